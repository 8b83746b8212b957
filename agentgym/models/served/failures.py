"""Reads what went wrong from a model server's response. Each provider has its own form for it."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

_LONGEST_ASKED = 300.0
_QUOTED_CHARACTERS = 300
_BUSY = {408, 409, 425, 429}
_NEVER_SERVED = {501, 505}
_BROKEN_OFF = ("error", "abort", "aborted", "insufficient_system_resource", "malformed_response")
# Of the Responses API: the states that hold no reply, and the reasons for an incomplete one that are the model's doing.
_NO_RESPONSE = ("failed", "cancelled", "queued", "in_progress")
_CUT_RESPONSE = ("max_output_tokens", "max_tokens", "max_messages", "content_filter")
# Its codes for a response that failed because of what the request holds.
_BAD_INPUT = re.compile(r"\b(invalid_prompt|bio_policy|invalid_image\w*|image_(too|parse|content|file)_\w+)\b")
# OpenAI's codes for billing, and Gemini's ids of daily quotas. Gemini words its limit for a minute just as OpenAI words
# an empty account, so the message cannot decide.
_NO_QUOTA = re.compile(r"insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_exceeded|PerDay")
_BAD_KEY = re.compile(r"invalid_api_key|API[ _]key[ _](not valid|invalid|expired)|pass a valid API key", re.IGNORECASE)
# Servers agree on no code for this, and each has its own words.
_TOO_LONG = re.compile(
    r"context[ _-](length|size|window)|max[_-]model[_-]len|maximum (model|prompt) length|(prompt|input) is too long"
    r"|maximum number of tokens|model token limit|`inputs` (tokens|must have less)",
    re.IGNORECASE,
)
_NOT_OFFERED = re.compile(r"unsupported|not support|unexpected endpoint", re.IGNORECASE)
# Some servers say this with a status that otherwise means an outage, such as 404 or 500.
_NO_PICTURES = re.compile(
    r"(not|that) support (image|vision|multi-?modal)|image input is not supported|required for image input"
    r"|not a multi-?modal",
    re.IGNORECASE,
)
_BASE64 = re.compile(r"(?<=base64,)[A-Za-z0-9+/=\\.]+|[A-Za-z0-9+/]{100,}=*")


@dataclass(frozen=True)
class Failure:
    status: int
    """The response's status, or the code of an error that came inside a 200."""
    message: str
    labels: str = ""
    """The error's code, type and parameter, and the ids of the quotas that it names."""
    wait: float | None = None
    """The seconds that the server asks to be left alone for."""
    inside_success: bool = False

    def __str__(self) -> str:
        return f"{self.status} {_BASE64.sub('...', self.message)[:_QUOTED_CHARACTERS]}"

    @property
    def text(self) -> str:
        """All the words of the error."""
        return f"{self.labels} {self.message}"

    @property
    def invalid_request(self) -> bool:
        """Whether the server objects to something that the request holds."""
        if self.inside_success:  # the request was accepted, so only plain words overrule that
            return bool(_TOO_LONG.search(self.text) or _NOT_OFFERED.search(self.text) or _BAD_INPUT.search(self.labels))
        return self.status in (400, 413, 422)

    @property
    def too_long(self) -> bool:
        return self.invalid_request and bool(_TOO_LONG.search(self.text))

    @property
    def takes_no_pictures(self) -> bool:
        return bool(_NO_PICTURES.search(self.text))

    @property
    def bad_key(self) -> bool:
        return self.status == 401 or (self.status in (200, 400) and bool(_BAD_KEY.search(self.text)))

    @property
    def out_of_quota(self) -> bool:
        """OpenRouter's 402 names a wait if the credit is only reserved for other requests."""
        return (self.status == 402 and self.wait is None) or bool(_NO_QUOTA.search(self.labels))

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        if self.out_of_quota or self.bad_key or self.invalid_request or self.takes_no_pictures or self.status == 403:
            return False
        if self.inside_success or self.status == 402:
            return True
        return self.status in _BUSY or (self.status >= 500 and self.status not in _NEVER_SERVED)


def read_body(response: httpx.Response) -> Any:
    """The JSON of a response, or None if it has none."""
    try:
        return response.json()
    except ValueError:
        return None


def read_failure(response: httpx.Response) -> Failure | None:
    """None if the response reports no failure, either by its status or in its body."""
    body = read_body(response)
    error = _find_error(body)
    if response.is_success and not error:
        return None
    error = error or body or response.text
    fields = error if isinstance(error, dict) else {"message": error}
    status = response.status_code
    if response.is_success and re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
        status = int(fields["code"])
    message = " ".join(_message(fields).split()) or response.reason_phrase
    return Failure(status, message, _labels(fields), _asked_wait(response, fields), response.is_success)


def _find_error(body: Any) -> Any:
    match body:
        case [first, *_]:  # Gemini puts its error in a list
            return _find_error(first)
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} if error:
            return error
        case {"choices": [{"finish_reason": str(reason)}, *_]} if reason.lower() in _BROKEN_OFF:
            return f'The reply ended with "{reason}".'
        case {"output": _, "status": str(status)} if status in _NO_RESPONSE:
            return f'The reply has the status "{status}".'
        case {"status": "incomplete", "incomplete_details": {"reason": str(reason)}} if reason not in _CUT_RESPONSE:
            return f'The reply ended with "{reason}".'
    return None


def _message(error: Mapping[str, Any]) -> str:
    match error:
        case {"message": message, "metadata": {"raw": raw}}:  # OpenRouter passes on its provider's words
            return f"{message}: {raw}"
        case {"message": {"detail": list(problems)}} | {"detail": list(problems)}:
            return "; ".join(map(_validation_problem, problems))
        case {"message": message} | {"detail": message}:
            return str(message)
    return str(error)


def _validation_problem(problem: object) -> str:
    """One of FastAPI's, without its copy of the request, in which every field's name would be found."""
    match problem:
        case {"loc": list(place), "msg": message}:
            return f"{'.'.join(map(str, place))}: {message}"
    return str(problem)


def _labels(error: Mapping[str, Any]) -> str:
    labels = [error.get(key) for key in ("code", "type", "param")]
    for detail in _objects(error.get("details")):
        labels += [violation.get("quotaId") for violation in _objects(detail.get("violations"))]
    return " ".join(label for label in labels if isinstance(label, str))


def _asked_wait(response: httpx.Response, error: Mapping[str, Any]) -> float | None:
    """From OpenAI's header in milliseconds, the standard header, or the delay in one of Gemini's errors."""
    milliseconds = _number(response.headers.get("retry-after-ms", ""))
    standard = response.headers.get("retry-after", "")
    delays = [str(detail.get("retryDelay")).removesuffix("s") for detail in _objects(error.get("details"))]
    waits = [milliseconds / 1000, _number(standard), _seconds_until(standard), *map(_number, delays)]
    return next((min(max(wait, 0), _LONGEST_ASKED) for wait in waits if math.isfinite(wait)), None)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _seconds_until(date: str) -> float:
    try:
        return email.utils.parsedate_to_datetime(date).timestamp() - time.time()
    except ValueError:
        return math.nan


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
