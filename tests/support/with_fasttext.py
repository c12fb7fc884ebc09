"""The fastText library as a judge. Debian's Python runs this, with python3-fasttext.

train TEXT MODEL OPTIONS [QUANTIZE_OPTIONS]   options as JSON
predict MODEL TEXTS                           prints each label's probability for a JSON list of texts
"""

import json
import sys

import fasttext

if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "train":
        text, path, options, *quantize = arguments
        model = fasttext.train_supervised(text, thread=1, verbose=0, **json.loads(options))
        for its in quantize:
            model.quantize(text, verbose=0, **json.loads(its))
        model.save_model(path)
    else:
        model = fasttext.load_model(arguments[0])
        with open(arguments[1]) as file:  # noqa: PTH123
            lines = [text.replace("\n", " ") + "\n" for text in json.load(file)]
        found = (model.f.predict(line, -1, 0.0, "strict") for line in lines)
        print(json.dumps([{label: score for score, label in its} for its in found]))
