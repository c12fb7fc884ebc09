"""Detecting test and validation splits from the names of files and of their neighbours."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple

from corpusmill.sources import names

_Kind = Literal["train", "held out"]
_Label = Literal["read", "ambiguous", "held out"]

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(set)?(?![a-z])")
# As in the `datasets` library, these words name a test split, and the other held-out ones a validation split.
_TEST_WORDS = r"test(ing)?|(dev|news)test|eval(uation)?|h[eo]ldout"
_TEST = re.compile(rf"(?<![a-z])({_TEST_WORDS})(set)?(?![a-z])")
_HELD_OUT = re.compile(rf"(?<![a-z])({_TEST_WORDS}|val(id(ation)?)?|dev)(set)?(?![a-z])")
# Each of these is as often a topic, as in testing.md or evaluation/.
_TOPIC = re.compile(r"(?<![a-z])(testing|evaluation)(?![a-z])")
_AFTER_DOT = re.compile(r"\w\.(train|test|val|dev|eval)")  # No title is written so.
_MANY_TITLES = 10
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?")  # Hugging Face once added a hash to it.
_WORD = re.compile(r"[^\W\d_]+")
_STOP_WORDS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "v"}


class Splits(NamedTuple):
    held_out: set[str]
    ambiguous: set[str]  # These may be a split, or may only have its word in their names.
    validation: set[str]  # Those of the held-out files that are no test data.


class _Name(NamedTuple):
    """A file's or folder's name, taken apart."""

    role: _Kind | None
    subject: tuple[str, ...]  # Its other words: ("news",) for news_test-01.jsonl.
    is_shard: bool
    may_be_title: bool
    is_named_as_split: bool  # As xnli.test, xnli.test.en and test_xnli.jsonl are, and dev_blogs is not.


def split_kind(name: str) -> _Kind | None:
    """What a name's words say, whatever else it holds. A name with words of both kinds says nothing."""
    train, held_out = _TRAIN.search(name.lower()), _HELD_OUT.search(name.lower())
    return None if bool(train) == bool(held_out) else "train" if train else "held out"


def is_validation_name(name: str) -> bool:
    """Whether a split of this name is for validation, and not for testing."""
    return split_kind(name) == "held out" and not _TEST.search(name.lower())


def find_splits(paths: Collection[str], *, texts_are_documents: bool = False) -> Splits:
    """Sort out the held-out files among a source's data files. There are none if they are all it has."""
    suspects = [path for path in paths if _HELD_OUT.search(path.lower())]
    if not suspects:
        return Splits(set(), set(), set())
    tree = _Tree(paths)
    labels = {path: tree.classify(path, texts_are_documents) for path in suspects}
    held_out, ambiguous = (
        {path for path in labels if labels[path] == its} for its in ("held out", "ambiguous")
    )
    if any(
        all(path in its or names.may_be_metadata(path) for path in paths) for its in (held_out, ambiguous)
    ):
        return Splits(set(), set(), set())
    return Splits(held_out, ambiguous, set(filter(tree.is_validation, held_out)))


class _Tree:
    """The names in each folder of a source."""

    def __init__(self, paths: Collection[str]) -> None:
        self._names: dict[str, _Name] = {}
        self._in_folder: dict[str, set[tuple[_Kind | None, tuple[str, ...]]]] = defaultdict(set)
        for path in paths:
            while path and path not in self._names:
                folder, _, last = path.rpartition("/")
                name = self._names[path] = _parse(last)
                self._in_folder[folder].add((name.role, name.subject))
                path = folder
        self._topics = {  # By folder: how many other subjects its names have.
            folder: sum(role is None and bool(subject) for role, subject in neighbours)
            for folder, neighbours in self._in_folder.items()
        }
        trained = [name for name in self._names.values() if name.role == "train"]
        self._trained_subjects = {name.subject for name in trained}
        self._has_train = any(not name.subject or not name.may_be_title for name in trained)

    def classify(self, path: str, texts_are_documents: bool) -> _Label:
        """Classify a path that holds a split's word. File names that read as titles are not treated as splits."""
        is_text = names.FORMATS.get(names.suffix(path), "text") in ("text", "html")
        is_page = is_text and (texts_are_documents or names.suffix(path) in ("md", "html", "htm"))
        steps = [*names.folders_above(path), path]
        step = next(filter(self.is_held_out, steps), None)
        if step is None:
            may_be_title = is_page or (is_text and self._topics[path.rpartition("/")[0]] >= _MANY_TITLES)
            is_ambiguous = any(map(self._is_ambiguous, steps[:-1] if may_be_title else steps))
            return "ambiguous" if is_ambiguous and not self._lies_in_train(path) else "read"

        folder, _, last = step.rpartition("/")
        name, topics = self._names[step], self._topics[folder]
        is_paired = name.subject in self._trained_subjects or ("train", ()) in self._in_folder[folder]
        is_topic = bool(_TOPIC.search(last.lower())) or (is_page and last.lower() == "dev")
        is_file, is_among_topics = step == path, topics > (0 if is_page else 1)
        if name.is_shard or (is_paired and not is_among_topics):
            return "held out"
        if is_page:
            signs = is_topic + is_file + (not is_paired)  # That it is a page of a manual.
            return "read" if signs >= (2 if is_among_topics else 3) else "ambiguous" if signs else "held out"
        if is_topic:
            return "ambiguous" if is_among_topics or is_text else "held out"
        may_be_article = topics >= _MANY_TITLES or (is_among_topics and not is_paired and not name.subject)
        return "ambiguous" if is_text and is_file and may_be_article else "held out"

    def is_held_out(self, path: str) -> bool:
        """Whether the path itself, or a folder above it, names a held-out split."""
        folder, _, last = path.rpartition("/")
        if folder and self.is_held_out(folder):
            return True
        name, neighbours = self._names[path], self._in_folder[folder]
        if name.role != "held out":
            return False
        if self._lies_in_train(path):
            return ("train", name.subject) in neighbours
        if not name.subject or name.is_shard:
            return True
        if name.subject in self._trained_subjects:
            # Among other titles, "Road test" is no split of "Road train".
            return not (name.may_be_title and " " in last and any(role is None for role, _ in neighbours))
        return not name.may_be_title and ((None, name.subject) in neighbours or ("train", ()) in neighbours)

    def is_validation(self, path: str) -> bool:
        """Whether no name speaks of a test, from the one that holds the path out down to the file's own."""
        steps = filter(self.is_held_out, (path, *names.folders_above(path)))
        return not any(_TEST.search(step.rpartition("/")[2].lower()) for step in steps)

    def _is_ambiguous(self, step: str) -> bool:
        name = self._names[step]
        return (
            name.role == "held out" and not name.may_be_title and (self._has_train or name.is_named_as_split)
        )

    def _lies_in_train(self, path: str) -> bool:
        for folder in names.folders_above(path):
            name, neighbours = self._names[folder], self._in_folder[folder.rpartition("/")[0]]
            if name.role == "train" and (not name.subject or ("held out", name.subject) in neighbours):
                return True
        return False


def _parse(name: str) -> _Name:
    role = split_kind(stem := names.stem(name).lower())
    rest, shard_numbers = _SHARD_NUMBER.subn(" ", stem)
    if role:
        rest = (_TRAIN if role == "train" else _HELD_OUT).sub(" ", rest)
    subject = tuple(word for word in _WORD.findall(rest) if word not in _STOP_WORDS)
    may_be_one_document = names.FORMATS.get(names.suffix(name), "text") in ("text", "json", "html")
    may_be_title = may_be_one_document and (" " in name or name[:2].istitle()) and not _AFTER_DOT.search(stem)
    spelled = _WORD.findall(_SHARD_NUMBER.sub(" ", stem)) if role else []
    words = [word for word in spelled if word not in _STOP_WORDS]
    last = words[-1:] + stem.split(".")[1:]
    is_named_as_split = any(_HELD_OUT.fullmatch(word) and not _TOPIC.fullmatch(word) for word in last)
    is_named_as_split |= words[:1] == ["test"] and not may_be_one_document
    return _Name(role, subject, shard_numbers > 0, may_be_title, is_named_as_split)
