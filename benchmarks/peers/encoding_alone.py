"""encoding_alone.py INPUT TOKENIZER: what no run can do without, on two threads. Nothing is measured or written."""

import sys
from concurrent.futures import ThreadPoolExecutor

from corpusmill.process import keep_pandas_out, take_over

take_over()
keep_pandas_out()


def main(folder: str, tokenizer: str) -> None:
    from corpusmill.encoders import load_encoder
    from corpusmill.readers.plan import plan_reading
    from corpusmill.settings.model import ReadOptions
    from corpusmill.sources.find import find_sources
    from corpusmill.sources.listing import list_files

    encoder, options = load_encoder(tokenizer), ReadOptions()
    listings = (
        list_files(source, options, ignore=[]) for source in find_sources(folder, single=False, ignore=[])
    )
    spans = (span for listing in listings for span in plan_reading(listing, options).spans)
    with ThreadPoolExecutor(2) as pool:
        print(
            sum(
                pool.map(lambda span: sum(len(encoder.encode(its.texts)[0]) for its in span.batches()), spans)
            )
        )


main(*sys.argv[1:])
