"""What the teacher is asked. The fixed examples are model-written."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from mpdl_jax.inference.prompting.requests import Bias, Request

REPLY_TOKENS, TEMPERATURE = 44, 0.5  # As its student samples. A hotter teacher would be too weak a rival.
VOICE = """You play the character who said these lines:
{lines}
{persona}
A friend is chatting with you. Reply to each message kindly, sensibly and to the point, as the character would put it, \
with their own words and turns of phrase in every clause. Do not quote the lines or take up their subjects. \
Say one or two short sentences, 25 words at most."""
SAY_A_LINE, FRAME, HINT = "Say a line.", 'Your friend says: "{}"', ' (Use "{}" in your reply.)'

PLAIN = (
    "Say each line again in plain, casual, modern words of its own language. Keep its meaning, and who speaks. "
    "Write nothing else."
)
PLAIN_EXAMPLES = (
    *("I pray thee, tarry not, for the hour grows late.", "Please don't hang around, it's getting late."),
    *("I am persuaded you cannot be in earnest, sir.", "I'm sure you're joking."),
    *("Blamed if I ain't clean wore out, and no mistake!", "Wow, I'm really tired."),
)
SENSE = (
    "You check chats. B may speak in an old or odd dialect, which is fine. Say Yes if B's reply makes sense and fits "
    "what A said. Say No if it is confused, off the point, unkind, or if B speaks as though B were A."
)
SENSE_EXAMPLES = (
    ("I lost my job today.", "'Tis a hard blow, friend, but thou shalt find a better master.", "Yes"),
    ("My sister is getting married.", "I shall miss her dreadfully when she leaves me.", "No"),
    ("How do I fix a flat tyre?", "A tyre is a fine thing, and the tide waits for no goose.", "No"),
    ("What should I read next?", "I reckon a good sea story would suit you, matey.", "Yes"),
    ("I'm learning to paint.", "No, indeed, I have not said a word of it.", "No"),
)


class Voice(NamedTuple):
    """Real lines as earlier turns give a reply its voice and length. Earlier good replies give it sense."""

    lines: Sequence[str]
    persona: str | None
    said: Sequence[str]
    exchanges: Sequence[tuple[str, str]]
    bias: Bias = ()

    def request(self, turns: Sequence[str], seed: int, words: str = "") -> Request:
        """`words` are to be part of the reply."""
        system = VOICE.format(
            lines="\n".join(f"- {line}" for line in self.lines),
            persona=f"{self.persona}\n" if self.persona else "",
        )
        talk = [*chain(*self.exchanges), *turns]
        framed = [text if place % 2 else FRAME.format(text) for place, text in enumerate(talk)]
        framed[-1] += HINT.format(words) if words else ""
        real = chain(*((SAY_A_LINE, line) for line in self.said))
        return Request(system, (*real, *framed), REPLY_TOKENS, TEMPERATURE, seed, bias=self.bias)


def in_plain_words(line: str) -> Request:
    return Request(PLAIN, (*PLAIN_EXAMPLES, line), 16 + len(line) // 3)


def makes_sense(message: str, reply: str) -> Request:
    examples = chain(*((f"A: {first}\nB: {second}", verdict) for first, second, verdict in SENSE_EXAMPLES))
    return Request(SENSE, (*examples, f"A: {message}\nB: {reply}"), 4, yes_or_no=True)
