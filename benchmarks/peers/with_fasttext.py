"""MODEL TEXTS: print the seconds that the fastText library takes to score a JSON list of texts."""

import json
import sys
import time
from pathlib import Path

import fasttext

if __name__ == "__main__":
    model = fasttext.load_model(sys.argv[1])
    lines = [text.replace("\n", " ") + "\n" for text in json.loads(Path(sys.argv[2]).read_text())]
    started = time.process_time()
    for line in lines:
        model.f.predict(line, 1, 0.0, "strict")
    print(time.process_time() - started)
