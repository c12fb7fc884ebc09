"""Every option, declared once, and the layers that it can be set in."""

from corpusmill.settings.model import Settings

__all__ = ["Settings"]
