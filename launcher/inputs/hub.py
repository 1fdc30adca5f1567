"""Fetches a model or a data set from the Hugging Face Hub to this machine."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import AccessError, ConfigError, last_lines
from launcher.util.progress import log

PREFIX = "hf://"
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_SOURCE = re.compile(rf"{PREFIX}(datasets/)?({_WORD}/{_WORD})/?(?:@({_WORD}(?:/{_WORD})*))?")


@dataclass(frozen=True)
class Repository:
    kind: str  # `model` or `dataset`
    id: str
    revision: str

    @classmethod
    def parse(cls, source: str) -> Repository:
        match = _SOURCE.fullmatch(source)
        if not match:
            hint = f"{PREFIX}ORG/NAME or {PREFIX}datasets/ORG/NAME, with @REVISION if you like"
            raise ConfigError(f"{source!r:.100} names nothing on the Hugging Face Hub", hint=hint)
        return cls("dataset" if match[1] else "model", match[2], match[3] or "main")

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]

    @property
    def cache_folder(self) -> str:
        """The name of its folder in the Hub's cache."""
        return "--".join([f"{self.kind}s", *self.id.split("/")])

    def fetch(self, commit: str = "") -> Path:
        """Returns its folder in the user's own cache, whose name is that of its commit."""
        import huggingface_hub
        from huggingface_hub import errors

        log.info("Fetching %s from the Hugging Face Hub", self.id)
        revision = commit or self.revision
        try:
            # Given a branch and no network, the download would settle for an older commit.
            if not re.fullmatch("[0-9a-f]{40}", revision):
                info = huggingface_hub.repo_info(self.id, repo_type=self.kind, revision=revision)
                revision = info.sha or revision
            folder = huggingface_hub.snapshot_download(
                self.id, repo_type=self.kind, revision=revision
            )
        except errors.RevisionNotFoundError:
            raise ConfigError(f"{self.id} has no revision {revision}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ConfigError(
                f"the Hugging Face Hub has no {self.kind} {self.id} that you may read",
                detail=last_lines(str(error), 2),
                hint="check its name; for a private or gated one, `hf auth login` on this machine",
            ) from None
        except Exception as error:  # each release has another HTTP library, with errors of its own
            raise AccessError(
                f"cannot fetch {self.id} from the Hugging Face Hub",
                detail=last_lines(str(error), 3),
                hint="run this on a machine that has internet; or name, with @, the whole commit "
                "of a copy that is in this machine's cache",
            ) from None
        return Path(folder)
