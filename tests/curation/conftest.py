import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill.arrow import string_buffers
from corpusmill.curation.letters import fold_letters, fold_words


@pytest.fixture(scope="session")
def fold():
    return lambda *texts: fold_letters(*string_buffers(pa.array(texts, pa.large_string())))


@pytest.fixture(scope="session")
def words():
    return lambda *texts: fold_words(*string_buffers(pa.array(texts, pa.large_string())))


@pytest.fixture(scope="session")
def true_shingles():
    """A text's shingles in order, by the manual's definition and none of our code."""

    def shingles(text):
        letters = "".join(
            character * (2 if unicodedata.east_asian_width(character) == "W" else 1)
            for character in unicodedata.normalize("NFC", text.casefold())
            if not character.isspace()
        )
        return [letters[start : start + 24] for start in range(len(letters) - 23)]

    return shingles


@pytest.fixture(scope="session", params=["ko_wikipedia", "en_wikipedia"])
def articles(request, shared):
    path = min((shared / "corpus" / request.param).glob("*.parquet"))
    texts = next(pq.ParquetFile(path).iter_batches(1000, columns=["text"]))["text"].to_pylist()
    return [text for text in texts if len(text) > 600][:200]
