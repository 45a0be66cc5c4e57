"""Says why a request to the hub failed, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from httpx2 import HTTPError, InvalidURL
from huggingface_hub import errors

from layoutc.errors import LayoutcError

_LOG_IN = "set HF_TOKEN, or run `hf auth login`"
OFFLINE = "it is not in the Hugging Face cache, and this is offline mode. Go online (unset HF_HUB_OFFLINE) to fetch it."


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (HTTPError, InvalidURL, OSError, ValueError, errors.XetDownloadError) as error:
        raise LayoutcError(f"{name}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on its web page, then {_LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no such repository, or it is private. Check its name; for a private one, {_LOG_IN}."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        way_out = f"Check your access: {_LOG_IN}" if status in (401, 403) else "Try again later"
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
    return f"the connection to the hub failed ({detail}). Check the network and HF_ENDPOINT, and try again."
