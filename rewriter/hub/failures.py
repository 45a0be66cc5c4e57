"""Says why a request to the hub failed, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from httpx2 import HTTPError, InvalidURL, TimeoutException

from layoutc.errors import LayoutcError
from layoutc.rewriter.hub.access import is_hugging_faces_choice
from layoutc.rewriter.hub.library import constants, errors

OFFLINE = "it is not in the Hugging Face cache, and this is offline mode. Go online (unset HF_HUB_OFFLINE) to fetch it."


class GivenUp(Exception):
    """No HTTP error, since huggingface_hub would try again after one."""


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (GivenUp, HTTPError, InvalidURL, OSError, ValueError, errors.XetDownloadError) as error:
        raise LayoutcError(f"{name}: {_cause(error)}") from error


def silence(seconds: float, variable: str) -> str:
    return f"the hub was silent for {seconds:g} s. {_check_the_network()}, or allow more seconds with {variable}."


def _cause(error: BaseException) -> str:
    if isinstance(error, GivenUp):
        return str(error)
    if isinstance(error, TimeoutException):
        return silence(constants.HF_HUB_DOWNLOAD_TIMEOUT, "HF_HUB_DOWNLOAD_TIMEOUT")
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on its web page, then {_log_in()}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no such repository, or it is private. Check its name; for a private one, {_log_in()}."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        way_out = f"Check your access: {_log_in()}" if status in (401, 403) else "Try again later"
        return f"the hub answered {status} ({error.server_message or error.response.reason_phrase}). {way_out}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return OFFLINE
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _cause(error.__cause__)
    if isinstance(error, OSError) and error.errno:
        return f"cannot write to the Hugging Face cache: {error.strerror}. Set HF_HUB_CACHE to another folder."
    detail = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, errors.HFValidationError):
        return f"{detail}."
    return f"the connection to the hub failed ({detail}). {_check_the_network()}, and try again."


def _check_the_network() -> str:
    return f"Check the network and {'HF_ENDPOINT' if is_hugging_faces_choice() else 'MODEL_ENDPOINT'}"


def _log_in() -> str:
    uses_saved = is_hugging_faces_choice() and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
    return "set HF_TOKEN, or run `hf auth login`" if uses_saved else "set HF_TOKEN"
