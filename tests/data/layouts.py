"""Small data folders in the layouts that the makers ship, filled with the toy language."""

from tests.toy import dialogue_rows, labelled_rows, transfer_rows, write_rows


def write_tcfc(folder):
    write_rows(folder / "tcfc_informal_dialogue_300k_url_filtered.txt", [(0, *row) for row in dialogue_rows()])
    write_rows(folder / "tcfc_formal_500k.txt", [(1, "", s1) for _, s1 in transfer_rows()])
    rows = labelled_rows()
    write_rows(
        folder / "tcfc_valid_1k.txt", rows + [(1, context, f"{reply} aye") for style, context, reply in rows if style]
    )


def write_gyafc(folder):
    for number, domain in enumerate(("Entertainment_Music", "Family_Relationships")):
        pairs = transfer_rows()[number::2]
        for side, name in enumerate(("informal", "formal")):
            write_rows(folder / domain / "train" / name, [pair[side : side + 1] for pair in pairs])
            tested = pairs[: 3 + side]
            write_rows(folder / domain / "test" / name, [(f"{pair[side]} yes",) for pair in tested])
            for reference in range(4):
                other = ("formal", "informal")[side]
                write_rows(
                    folder / domain / "test" / f"{other}.ref{reference}",
                    [(pair[1 - side] + "!" * reference,) for pair in tested],
                )


def write_shakespeare(folder):
    for split, pairs in (
        ("train", transfer_rows()[8:]),
        ("valid", transfer_rows()[:4]),
        ("test", transfer_rows()[4:8]),
    ):
        for side, name in enumerate(("modern", "original")):
            write_rows(folder / f"{split}.{name}.nltktok", [(f"{pair[side]} .",) for pair in pairs])


def write_data_folder(folder):
    write_tcfc(folder / "tcfc")
    write_gyafc(folder / "GYAFC_Corpus")
    write_shakespeare(folder / "shakespeare")
    write_rows(folder / "sdgc/SDGC_1000_test.txt", labelled_rows())
    return folder
