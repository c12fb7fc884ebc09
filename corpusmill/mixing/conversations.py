"""Conversations in a mix. It has only their tokens, so it cannot shorten one, and never cuts one."""

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.errors import OutputError
from corpusmill.mixing.shares import Supply
from corpusmill.settings.model import Pack, Settings
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.tables import PADDING


def longest_conversation(pack: Pack, seq_len: int | None) -> int | None:
    return seq_len if pack == "best-fit" else None


def supply_of(output: Destination, manifest: Manifest, settings: Settings) -> Supply:
    """What a set offers, less the conversations that are longer than the mix's block."""
    supply = Supply.of(manifest)
    if not manifest.has_mask or not (longest := longest_conversation(*settings._packing(conversations=True))):
        return supply
    for role, side in manifest.sides.items():
        try:
            with pq.ParquetFile(pa.BufferReader(output.read(side.index_file))) as file:
                index = file.read(["length", "doc"], use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise OutputError(
                f"{manifest.source} cannot be mixed: {side.index_file} is missing or damaged. Build it again."
            ) from error
        lengths = index["length"].to_numpy()[index["doc"].to_numpy() != PADDING]
        fitting = lengths[lengths <= longest]
        supply = supply._replace(too_long=supply.too_long + len(lengths) - len(fitting))
        if role == "train":
            supply = supply._replace(tokens=int(fitting.sum()), documents=len(fitting))
        else:
            supply = supply._replace(val_tokens=int(fitting.sum()), val_documents=len(fitting))
    return supply
