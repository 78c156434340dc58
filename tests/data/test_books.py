import textwrap

import pytest

from data_pipeline.errors import UserError

STORY = [
    "Mr. Mole came down to the pier at dawn, and stood for a long while by the “Jolly Eel” with his _old_ lamp.",
    "“The boat is late,” said he at length; “and I like it not. Is there a wind?”",
    "Vole shook his head. Then he turned and whispered, “None at all.” The tide ran out.",
    "“Look there!” Mole cried. “It is a sail, and it is coming this way as fast as a sail can come.",
    "“We shall dine after all,” he added, and lit the lamp. Nobody answered him.",
]
SPEECH = [
    *("The boat is late, and I like it not.", "Is there a wind?", "None at all.", "Look there!"),
    *("It is a sail, and it is coming this way as fast as a sail can come.", "We shall dine after all."),
]
NARRATION = [STORY[0].replace("_", ""), "Vole shook his head.", "The tide ran out.", "Nobody answered him."]
FRONT = (
    "The Project Gutenberg eBook of The Pier\n\n*** START OF THE PROJECT GUTENBERG EBOOK THE PIER ***\n\n"
    "Produced by nobody\n\nTHE PIER\n\nCONTENTS\n\n I. The Lamp . . . 1\n II. The Sail . . . 9\n\n"
    "CHAPTER I.\n\nThe lamp\n\n[Illustration]\n\n"
)
BACK = "\n\n* * *\n\nEnd of Project Gutenberg's The Pier\n\n*** END OF THE PROJECT GUTENBERG EBOOK ***\n\nA licence.\n"


def texts(corpus):
    return [text for (text,) in corpus.records]


@pytest.mark.parametrize("marks", ["“”", '""', "‘’", "''", "«»"])
@pytest.mark.parametrize("width", [60, 1000])
def test_speech_is_told_from_narration(read, marks, width):
    swap = str.maketrans("“”", marks)
    book = (FRONT + "\n\n".join(textwrap.fill(paragraph, width) for paragraph in STORY) + BACK).translate(swap)
    corpus = read("a.txt", book, "text")
    assert texts(corpus) == SPEECH and "only its speech" in corpus.layout
    assert corpus.left_out == {
        "line of the Project Gutenberg frame": 5,
        "editor's note": 2,
        "heading": 4,
        "line of the contents": 3,
        "narration": 4,
        "words such as “said he”": 4,
    }
    narration = [text.translate(swap) for text in NARRATION]
    assert texts(read("a.txt", book, "text", prose="narration")) == narration
    assert sorted(texts(read("a.txt", book, "text", prose="all"))) == sorted(SPEECH + narration)


def test_a_book_with_little_speech_gives_all_its_prose(read):
    corpus = read("a.txt", FRONT + "\n\n".join(STORY[:1] * 5 + STORY[2:3]), "text")
    assert len(corpus.records) == 8 and "all of it, since 1 of its 8" in corpus.layout
    with pytest.raises(UserError, match="Use it as style text"):
        read("a.txt", FRONT + STORY[0])
