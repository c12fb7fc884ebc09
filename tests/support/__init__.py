"""Helpers that several test modules share."""

import os

import pytest


def unavailable(reason):
    """Skip a test for want of something outside the checkout. In CI everything must run, so fail."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip this test: {reason}")
    pytest.skip(reason)
