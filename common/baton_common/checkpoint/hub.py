"""Downloads from the Hugging Face hub, into its own cache."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton_common.checkpoint.gguf_file.names import file_with_tag, parts_of
from baton_common.errors import SetupError, first_line

_ANSWER_TIMEOUT_S = 10.0


def fetch_small_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the snapshot's folder. When the hub does not answer, what is in the cache will do."""
    with _as_setup_error(name, revision), disable_progress_bars():
        try:
            model_info(name, revision=revision, timeout=_ANSWER_TIMEOUT_S)  # the download itself would wait for ever
        except Exception:
            with suppress(errors.LocalEntryNotFoundError):
                return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
            raise
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def fetch_large_file(name: str, snapshot: Path, file: Path) -> None:
    """Adds the file to the snapshot if the hub has it. It runs on this thread, so that Ctrl-C stops it."""
    commit, path = snapshot.name, file.relative_to(snapshot).as_posix()
    with _as_setup_error(name, commit), suppress(errors.RemoteEntryNotFoundError):
        if try_to_load_from_cache(name, path, revision=commit) is None:  # the cache also knows what a commit lacks
            hf_hub_download(name, path, revision=commit)


def fetch_gguf(name: str, revision: str | None) -> Path:
    """Downloads `OWNER/REPOSITORY/FILE`, and the other parts too if the model is split over several files."""
    owner, repository, file = name.split("/", 2)
    with _as_setup_error(name, revision):
        paths = [hf_hub_download(f"{owner}/{repository}", part, revision=revision) for part in parts_of(file)]
    return Path(paths[0])


def fetch_tagged_gguf(name: str, revision: str | None) -> Path:
    """Downloads `OWNER/REPOSITORY:TAG`. When the hub does not answer, what is in the cache will do."""
    repository, tag = name.split(":")
    with _as_setup_error(repository, revision):
        try:
            listed = model_info(repository, revision=revision, timeout=_ANSWER_TIMEOUT_S).siblings or []
        except Exception:
            with suppress(errors.LocalEntryNotFoundError, SetupError):
                folder = Path(
                    snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)
                )
                cached = (file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf"))
                return folder / file_with_tag(repository, tag, cached)
            raise
    return fetch_gguf(f"{repository}/{file_with_tag(repository, tag, (each.rfilename for each in listed))}", revision)


@contextmanager
def _as_setup_error(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise SetupError(f"There is no folder {name}, and that is not a valid name on the Hugging Face hub.") from error
    except errors.GatedRepoError as error:
        raise SetupError(f"{name} is gated; accept its terms on the Hugging Face hub and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {revision}.") from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(f"There is no folder {name}, and no public model of that name on the hub.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise SetupError(f"There is no folder {name}, and the hub answers {status} for it; check the name.") from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise SetupError(f"Cannot download {name}: {first_line(error)}.") from error
