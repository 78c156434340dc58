"""The same three pairs, as people really save them."""

import csv
import gzip
import io
import json

PAIRS = [("Café, or tea?", 'She said "tea"; so tea.'), ("=1+1", "It’s two"), ("NA", "null")]
TSV = "".join("\t".join(pair) + "\n" for pair in PAIRS)


def table(rows, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


SAVED = {
    "stray-quotes.tsv": TSV,
    "tabs.txt": TSV,
    "bom.tsv": TSV.encode("utf-8-sig"),
    "utf16.tsv": TSV.encode("utf-16"),
    "utf16-no-mark.tsv": TSV.encode("utf-16-be"),
    "windows.tsv": TSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.tsv": TSV.replace("\n", "\r"),
    "blank-rows.tsv": "\n\t\n" + TSV.replace("\n", "\t\n\n"),
    "quoted.tsv": table(PAIRS, "\t", quoting=csv.QUOTE_ALL),
    "packed.tsv.gz": gzip.compress(TSV.encode()),
    "bare.csv": table(PAIRS),
    "semicolons.csv": table([("Context", "REPLY"), *PAIRS], ";"),
    "semicolons-bare.csv": table(PAIRS, ";"),
    "declared.csv": "sep=;\n" + table(PAIRS, ";"),
    "title.csv": table([("My chats", ""), ("", ""), (" Prompt ", "Response"), *PAIRS]),
    "title-bare.tsv": "My chats\n\n" + TSV,
    "extra.csv": table([("id", "reply", "note", "context"), *((n, b, "x", a) for n, (a, b) in enumerate(PAIRS))]),
    "numbered.tsv": "".join(f"{n}\t{a}\t{b}\n" for n, (a, b) in enumerate(PAIRS)),
    "fields.jsonl": json_lines({"Context": a, "reply": b, "id": 1} for a, b in PAIRS),
    "arrays.jsonl": json_lines(PAIRS),
    "array.json": json.dumps([{"question": a, "answer": b} for a, b in PAIRS], indent=2),
    "arrays.json": json.dumps(PAIRS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"post": a, "response": b} for a, b in PAIRS]}),
    "columns.json": json.dumps({"context": [a for a, _ in PAIRS], "reply": [b for _, b in PAIRS]}),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in PAIRS]
    ),
    "turns.txt": "\n\n".join("\n".join(pair) for pair in PAIRS),
}
