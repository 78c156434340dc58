"""Rough imitations of other styles, and of nonsense, by rule. They teach the relevance judge the difference."""

import re
from random import Random

Rules = dict[str, str]  # A pattern -> its replacements, separated by `|`. Earlier rules go first.

ARCHAIC: Rules = {
    "are you": "art thou", "you are|you're": "thou art", "do you": "dost thou", "did you": "didst thou",
    "have you": "hast thou", "you have|you've": "thou hast", "will you": "wilt thou",
    "you will|you'll": "thou shalt|thou wilt", "can you|could you": "canst thou", "you can": "thou canst",
    "would you": "wouldst thou", "you would|you'd": "thou wouldst", "should you": "shouldst thou",
    "you should|you need to": "thou shouldst|thou must needs", "were you": "wert thou",
    "you were": "thou wast|thou wert", "you did": "thou didst", "you don't": "thou dost not", "you do": "thou dost",
    "thank you|thanks": "I thank thee|gramercy|many thanks", "yourself": "thyself", "yours": "thine", "your": "thy",
    r"you(?=[.,!?]| (?:to|a|the|for|in|at|with|so)\b)": "thee", "you": "thou|thee|ye",
    "it is|it's|that's|that is": "'tis", "it was|that was": "'twas", "it will|it'll": "'twill", "it would": "'twould",
    "don't know": "know not", "don't think": "think not", "don't worry": "fear not|fret not", "don't have": "have not",
    "don't": "do not", "didn't": "did not", "can't": "cannot", "won't": "shall not", "isn't": "is not",
    "I think|I guess|I bet": "methinks|I warrant|I trow", "I'm going to|I'll|I will": "I shall", "I'm": "I am",
    "I've": "I have", "I hope": "I pray|pray heaven", "I want to|I'd like to|I would love to": "I would fain",
    "let's": "let us|come, let us", "has": "hath", "does": "doth", "says": "saith", "sounds|seems": "doth seem|seemeth",
    r"(mak|tak|com|lov|giv|need|look|want|know|feel)e?s": r"\1eth",
    "yes|yeah|yep|sure": "ay|aye|yea|ay, marry", "no(?=[,.!])|nope": "nay", "please": "prithee|pray|I pray thee",
    "oh no|ugh": "alas|alack|fie", "oh|wow": "O|by my troth|zounds", "okay|ok|alright": "so be it|'tis well",
    "hello|hi|hey": "good morrow|well met|how now", "goodbye|bye": "fare thee well|adieu",
    r"very|really|pretty|so(?= \w+[.!])": "most|passing|full|right", "maybe|probably": "perchance|mayhap|belike",
    "why": "wherefore", "before": "ere", "soon|later": "anon", "here": "hither", "there(?=[.!?])": "thither|yonder",
    "nothing": "naught", "anything": "aught", "often": "oft", "never": "ne'er", "over": "o'er", "today": "this day",
    "tomorrow": "on the morrow", "last night": "yesternight", "definitely|actually|absolutely": "verily|in sooth",
    "great|awesome|amazing|nice|cool": "wondrous|goodly|fair|brave", "happy|fun|excited": "merry|blithe|joyful",
    "sad|upset": "woeful|heavy of heart", "sorry": "grieved|sore sorry", "terrible|awful|bad": "grievous|foul|ill",
    "tired": "weary", "scared|afraid": "afeard", "angry|mad": "wroth|vexed", "news": "tidings", "happened": "befell",
    "job|work": "labour|toil", "money": "coin|gold", "car": "carriage", "doctor": "physician", "girl": "maiden",
    "guy": "fellow|knave", "food|dinner": "victuals|supper", "party": "revel|feast", "house": "dwelling",
    "hurry": "make haste", "wait|stay": "tarry", "ask": "entreat", "help": "aid", "between": "betwixt",
}  # fmt: skip
OPENINGS = ("Marry", "Verily", "Forsooth", "Good sir", "Why, then", "In faith", "O", "Come", "Sirrah", "Hark")
ADDRESSES = ("my lord", "good sir", "gentle friend", "madam", "sweet lady", "good cousin", "I warrant thee", "i' faith")
CASUAL: Rules = {
    "you're|your": "ur", "you": "u|ya", "are": "r", "going to": "gonna", "want to": "wanna", "yes|yeah": "yea|yup|ya",
    "because": "cuz", "I don't know": "idk|dunno", "thanks|thank you": "thx", "please": "pls", "really": "rly|super",
    "oh|wow": "omg|dude", r"(\w+)'(\w+)": r"\1\2",
}  # fmt: skip


def archaic(text: str, rng: Random) -> str:
    text = _apply(ARCHAIC, text, rng)
    if rng.random() < 0.3:
        text = f"{rng.choice(OPENINGS)}, {text}"
    if rng.random() < 0.3:
        text = re.sub(r"(?=[.!?]|$)", f", {rng.choice(ADDRESSES)}", text, count=1)
    return text


def casual(text: str, rng: Random) -> str:
    return re.sub(r"[,.]", "", _apply(CASUAL, text, rng)) + rng.choice(("", "", " lol", " haha", "!!", " :)"))


def shuffled(text: str, rng: Random) -> str:
    words = text.split()
    return " ".join(rng.sample(words, len(words)))


def _apply(rules: Rules, text: str, rng: Random) -> str:
    text = text.replace("’", "'")
    for pattern, replacements in rules.items():
        text = re.sub(rf"(?<![\w'])(?:{pattern})(?![\w'])", rng.choice(replacements.split("|")), text, flags=re.I)
    return text
