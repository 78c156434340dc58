"""Finds what a model must not learn by heart: passwords, keys, phone numbers, e-mail addresses and bank details."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

_SUSPECT = re.compile(r"[\d@]|pass|pw|\S{20}|PRIVATE KEY|contraseña|senha|wachtwoord|парол|密码|密碼|パスワ|비밀", re.I)
_EMAIL = re.compile(r"\w(?:@| ?[(\[]at[)\]] ?)[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[^\W\d]{2}")
_CARD = re.compile(
    r"(?<![\d+])(?<!\d\.)(?=([2-6]\d{3}(?:(?:[ .-]{1,3}\d{4}){3}|[ .-]\d{6}[ .-]\d{4,5}|\d{9,15}))(?!\d))"
)
_IBAN = re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?\b", re.I)
_SOCIAL_SECURITY = re.compile(r"(?<![\d-])\d{3}-\d\d-\d{4}(?![\d-])")

_DIGITS = re.compile(r"(?<![\w$€£])(?<!\d[:.,/-])\+?\(?\d(?:[ ()./‐-–-]{0,2}\d){6,40}(?![\w%]|[:,]\d)", re.ASCII)
_NOT_A_PHONE = re.compile(r"\d{4}[./-]\d\d?[./-]\d\d?\b|\d\d?[./-]\d\d?[./-]\d{4}\b|[\d ]*000 ?000$|\d+\.\d+$")
_USUAL_PHONE = re.compile(
    r"(?<!\d)(?:\d{3}[ ).-]+\d{3}[ .-]\d{4}|^[2-9]\d\d-(?!\d000)\d{4}$|^0[1-9](?:[ ./-]?\d){8,9})(?!\d)"
)
_PHONE_CUE = re.compile(
    r"\b(?:call|(?<!the )(?<!a )ring|dial|(?:tele)?phone|tel|mobile|cell|text me|whatsapp|wa\.me|"
    r"(?:my|his|her|your) number)\b",
    re.I,
)
_REGIONS = ("US", "GB", "CN", "IN", "BR", "RU", "DE", "FR", "ES", "JP", "AU")  # For a number without its country.

_PASSWORD = r"(?:pass ?(?:word|code|phrase|wort)s?|passwd|pwd?|contraseña|mot de passe|senha|wachtwoord|пароль)\b"
_PASSWORD_CUE = re.compile(
    rf"(?<![^\W_]){_PASSWORD}|\b(?:wi-?fi (?:key|pass|is)|(?:my|the) pass is)\b|密码|密碼|パスワード|비밀번호", re.I
)
_CODE_CUE = re.compile(
    r"\b(?:pin|cv[vc]|otp|(?:door|gate|safe|lock|alarm|access|security|verification|login|wi-?fi) code)\b", re.I
)
_CODE = re.compile(r"(?<![\d$€£:.,])\d{3,8}(?![\w%]|[:.,]\d)", re.ASCII)
_WORD_WITH_DIGIT = re.compile(r"(?<![!-~])(?!\d+(?:[:.]\d\d)?(?:st|nd|rd|th|[ap]m|s)?\W*(?![!-~]))(?=[!-~]*\d)[!-~]{4}")
_PREDICATES = (
    "a|an|the|not|no|too|so|on|in|at|by|for|my|your|his|her|our|still|also|very|really|just|always|never|what|that|"
    r"wrong|right|correct|incorrect|invalid|weak|strong|long|short|easy|hard|safe|secure|different|"
    r"(?:chang|expir|sav|stor|requir|need|leak|hack|hash|encrypt|compromis|updat|reject|accept|lock|block)ed|"
    r"working|missing|being|going|getting|expiring|reset|stolen|written|lost|gone|there|here|fine|good|bad"
)
_PASSWORD_GIVEN = re.compile(
    rf"(?<![^\W_]){_PASSWORD}(?: (?:for|to|of)(?: \S+){{1,4}}?)?"
    rf"(?:\s*[:=]\s*|(?:'s| is| was| to(?= \S+\W*$)| ist| es| est) "
    rf"(?:still |now |just )?(?!(?:{_PREDICATES})\b))\S{{3}}",
    re.I,
)
_ONE_WORD = re.compile(r"\s*(?:it['’]?s |it is )?(?!thanks|sorry|nothing|dunno|\w+ly\b)\S{6,}\s*", re.I)
_MIXED = r"(?<!\S)(?!\S*(?://|www\.|\.[a-z]{2,3}/))(?=\S*[a-z])(?=\S*[A-Z])(?=\S*\d)"
_STRONG_PASSWORD = re.compile(rf"{_MIXED}(?=\S*\w[!#$%^&*@]\w|\S*\d[!#$%^&*@])\S{{9,}}", re.ASCII)
_KEY = re.compile(rf"{_MIXED}\S*?[\w-]{{24}}|\b(?:sk|hf|pk)[_-][\w-]{{24}}", re.ASCII)
PATIENCE = 4  # Messages after a question that may hold its answer.
_LONG_WORD = re.compile(r"\S{16}|PRIVATE KEY")
_ENDLESS_WORD = re.compile(r"(\S{300})\S+")  # The patterns would take the square of its length.


def secret_in(text: str, before: str = "") -> str | None:
    """The kind of secret that `text` holds, if any. It may answer a question for one in the text `before`."""
    if _PASSWORD_CUE.search(before) and (
        _WORD_WITH_DIGIT.search(text) or ("?" in before and _ONE_WORD.fullmatch(text))
    ):
        return "a password"
    if not _SUSPECT.search(text):
        return None
    text = _ENDLESS_WORD.sub(r"\1", text).replace("\xa0", " ").replace("\u202f", " ")
    if _EMAIL.search(text):
        return "an e-mail address"
    if _has_bank_details(text):
        return "a card or account number"
    if _has_phone_number(text, before):
        return "a phone number"
    if (
        (_PASSWORD_CUE.search(text) and (_WORD_WITH_DIGIT.search(text) or _PASSWORD_GIVEN.search(text)))
        or (_CODE_CUE.search(f"{before} {text}") and _CODE.search(text))
        or _STRONG_PASSWORD.search(text)
    ):
        return "a password"
    if _LONG_WORD.search(text) and (_KEY.search(text) or any(key.search(text) for key in _known_keys())):
        return "a key"
    return None


def open_question(messages: Sequence[str]) -> str:
    """The last of these messages, after a shortly earlier one that asks for a password: "hang on" may come between."""
    asked = (text for text in messages[-PATIENCE:-1] if "?" in text and _PASSWORD_CUE.search(text))
    return " ".join([*asked, *messages[-1:]])


def _has_bank_details(text: str) -> bool:
    for kind, pattern in (("card", _CARD), ("iban", _IBAN)):
        for number in pattern.findall(text):
            with suppress(ValueError):  # Its check digits are wrong.
                return bool(_validators()[kind].validate_python(re.sub(r"\W", "", number).upper()))
    return bool(_SOCIAL_SECURITY.search(text))


def _has_phone_number(text: str, before: str) -> bool:
    for written in (found for found in _DIGITS.findall(text) if not _NOT_A_PHONE.match(found)):
        import phonenumbers

        if _USUAL_PHONE.search(written) or _PHONE_CUE.search(f"{before} {text}"):
            return True
        if written.startswith("+"):
            found = any(phonenumbers.PhoneNumberMatcher(written, None, phonenumbers.Leniency.POSSIBLE))
        else:
            could_be = 9 <= sum(map(str.isdigit, written)) <= 13 and bool(re.search(r"\d{3}", written))
            found = could_be and any(any(phonenumbers.PhoneNumberMatcher(written, place)) for place in _REGIONS)
        if found:
            return True
    return False


@cache
def _validators() -> dict[str, Any]:
    from pydantic import TypeAdapter
    from pydantic_extra_types.iban import IBAN
    from pydantic_extra_types.payment import PaymentCardNumber

    return {"card": TypeAdapter(PaymentCardNumber), "iban": TypeAdapter(IBAN)}


@cache
def _known_keys() -> list[re.Pattern[str]]:
    """The scanner's patterns alone, so that it never asks a service whether a key works."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors: dict[str, Any] = get_mapping_from_secret_type_to_class()
    unwanted = ("Public IP (ipv4)", "Artifactory Credentials")  # These match ordinary words and numbers.
    return [key for name, kind in detectors.items() if name not in unwanted for key in getattr(kind(), "denylist", ())]
