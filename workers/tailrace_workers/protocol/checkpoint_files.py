"""A checkpoint's files, in a folder or on the Hugging Face Hub, and why one cannot be had."""

import contextlib
import errno
import logging
import ssl
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from tailrace_workers.protocol.config import StartupError, TransientStartupError

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_PARALLEL_DOWNLOADS = 8
_POLL_SECONDS = 1
# Long, since huggingface_hub writes in large pieces. It gives up on a silent socket much sooner.
_DOWNLOAD_STALL_SECONDS = 900
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


def fetch(
    model: str,
    revision: str | None,
    name: str,
    progress_bar: Any = None,
    cache_dir: str | None = None,
) -> Path | None:
    """The local path of a file, which it downloads if need be. None if there is no such file.

    Raises StartupError: a TransientStartupError if the Hub may answer later.
    """
    if Path(model).is_dir():
        return find_local(model, revision, name)
    try:
        if revision and REGEX_COMMIT_HASH.fullmatch(revision):
            # What the cache knows of a commit, a file's absence included, cannot be out of date.
            known = try_to_load_from_cache(model, name, cache_dir, revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
        return Path(
            hf_hub_download(
                model, name, revision=revision, cache_dir=cache_dir, tqdm_class=progress_bar
            )
        )
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise download_error(model, revision, name, error) from error


def fetch_optional(
    model: str, revision: str | None, name: str, is_usual: bool = True
) -> Path | None:
    """A file that a checkpoint may lack. A busy Hub must not pass for its absence.

    But a cache that has the weights is taken as complete when the Hub cannot be asked.
    """
    try:
        return fetch(model, revision, name)
    except TransientStartupError:
        if not any(find_local(model, revision, each) for each in (WEIGHTS_FILE, WEIGHTS_INDEX)):
            raise
    except StartupError:
        pass  # If the model cannot do without the Hub, its weights will say why.
    if is_usual:
        logger.warning("Going on without a %s: none is cached or could be fetched.", name)
    return None


def fetch_all(
    model: str,
    revision: str | None,
    names: Sequence[str],
    progress_bar: Any,
    cache_dir: str | None = None,
) -> list[Path | None]:
    """`fetch` for several large files at once.

    It has a deadline of its own, since to `StartProgress` its polling looks like progress.
    """
    if Path(model).is_dir():
        return [find_local(model, revision, name) for name in names]
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS, "download")
    try:
        downloads = [
            pool.submit(fetch, model, revision, name, progress_bar, cache_dir) for name in names
        ]
        sizes, changed_at = None, time.monotonic()
        # After a failure the others go on, so that the next attempt finds them in the cache.
        while wait(downloads, _POLL_SECONDS).not_done:
            if sizes != (sizes := _cached_sizes(model, cache_dir)):
                changed_at = time.monotonic()
            elif time.monotonic() - changed_at > _DOWNLOAD_STALL_SECONDS:
                raise TransientStartupError(
                    f"the download of {model} has not advanced for {_DOWNLOAD_STALL_SECONDS} s"
                )
        return [download.result() for download in downloads]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def find_local(
    model: str, revision: str | None, name: str, cache_dir: str | None = None
) -> Path | None:
    """A file of the folder or of the Hub's cache. It never asks the Hub."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    cached = try_to_load_from_cache(model, name, cache_dir, revision)
    return Path(cached) if isinstance(cached, str) else None


def is_hub_error(error: BaseException) -> bool:
    """Whether the Hub's refusal or absence is behind an error, such as one of transformers'."""
    kinds = (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, ConnectionError, TimeoutError)
    # huggingface_hub's own HTTP library differs between its versions.
    return any(
        isinstance(cause, kinds) or type(cause).__module__.startswith("httpx")
        for cause in _causes(error)
    )


def download_error(model: str, revision: str | None, what: str, error: Exception) -> StartupError:
    """The true cause: huggingface_hub reports most failures as a file that is not in its cache."""
    causes = list(_causes(error))
    subject = f"the model {model!r}"
    failed = f"{what} of {subject} is not cached, and the Hub did not supply it"
    for cause in causes:
        if isinstance(cause, errors.HFValidationError):
            return StartupError(f"{subject} was not found: there is no such folder")
        if isinstance(cause, errors.HfHubHTTPError):
            if refusal := _refusal(cause, revision):
                return StartupError(f"{subject} {refusal}")
            return TransientStartupError(f"{failed}: it answered {_status(cause)}")
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return StartupError(f"{failed}: HF_HUB_OFFLINE is set")
        if isinstance(cause, errors.FileMetadataError | ssl.SSLCertVerificationError):
            return StartupError(f"{failed}: {_one_line(cause)}")
        if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            return StartupError(
                f"{what} of {subject} cannot be saved: {_one_line(cause)}; "
                "set HF_HOME to a writable folder with enough room"
            )
    if isinstance(error, ValueError) or any("UnsupportedProtocol" in repr(c) for c in causes):
        return StartupError(f"{failed}: {_one_line(error)}")  # A malformed name or HF_ENDPOINT.
    return TransientStartupError(f"{failed}: {_one_line(causes[-1])}")


def _refusal(error: errors.HfHubHTTPError, revision: str | None) -> str | None:
    """None if the Hub is only busy."""
    code = error.response.status_code
    answer = f"the Hugging Face Hub answered {_status(error)}"
    if code >= 500 or code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return None
    if isinstance(error, errors.GatedRepoError):
        return "is gated: accept its licence on the Hugging Face Hub, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError) or code == HTTPStatus.NOT_FOUND:
        return f"was not found: it is no folder, and {answer}; a private model needs HF_TOKEN"
    if code == HTTPStatus.UNAUTHORIZED:
        return f"needs a valid HF_TOKEN: {answer}"
    if code == HTTPStatus.FORBIDDEN:
        return f"may not be read: {answer}; check HF_TOKEN's permissions, and any proxy"
    return f"could not be downloaded: {answer}"


def _status(error: errors.HfHubHTTPError) -> str:
    response = error.response
    reason = error.server_message or response.reason_phrase
    return f"{response.status_code} ({_one_line(reason)})" if reason else str(response.status_code)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _one_line(cause: object) -> str:
    return " ".join(str(cause).split()) or type(cause).__name__


def _cached_sizes(model: str, cache_dir: str | None) -> dict[str, int]:
    """Those of partial files too, so it also follows a download that another process leads."""
    repository = repo_folder_name(repo_id=model, repo_type="model")
    sizes = {}
    for path in Path(cache_dir or constants.HF_HUB_CACHE, repository).glob("blobs/*"):
        with contextlib.suppress(OSError):  # A finished file is renamed.
            sizes[path.name] = path.stat().st_blocks
    return sizes
