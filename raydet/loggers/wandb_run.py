"""One wandb run, kept by a thread of its own, so that wandb can neither stall training nor end it."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raydet.evaluation.scoring import Scored
from raydet.job.schema import Wandb, is_wandb_project
from raydet.loggers import wandb_overlays
from raydet.loggers.base import Logger, Picture, RunInfo
from raydet.loggers.call_queue import FINISH_SECONDS, CallQueue
from raydet.store.weights import weights_file
from raydet.utils import downloads, paths, private
from raydet.utils.errors import InputError, one_line

START_SECONDS = 30


def base_url() -> str:
    """The server that wandb would use here: WANDB_BASE_URL, or the one that `wandb login --host` chose."""
    return os.environ.get("WANDB_BASE_URL") or private.wandb_host()


def api_key() -> str | None:
    """The key of this machine's login, as wandb itself finds it. Nothing is sent or written."""
    return os.environ.get("WANDB_API_KEY") or private.wandb_login(base_url())


def default_project() -> str:
    """That of a job which names none."""
    project = os.environ.get("WANDB_PROJECT") or Wandb().project
    if not is_wandb_project(project):
        raise InputError(f"wandb refuses WANDB_PROJECT={project:.60} as a project's name. A team goes in WANDB_ENTITY.")
    return project


def require_accepted(settings: Wandb) -> None:
    """Refuses what wandb would, in the job or in this machine's WANDB_* variables. Nothing is sent."""
    if choose_mode(settings, None) == "disabled":
        return
    if "/" in (settings.entity or ""):  # only wandb's server would say so
        raise InputError(f"wandb refuses the entity '{settings.entity}'. Name the team alone, and set wandb.project.")
    import wandb

    try:
        checked = wandb.Settings(
            project=settings.project, entity=settings.entity, run_group=settings.group, run_tags=settings.tags
        )
        private.apply_wandb_variables(checked)
    except (ValueError, wandb.errors.Error) as error:
        cause = str(error)
        if isinstance(error, ValidationError):  # whose own text repeats the value, which may be a key
            cause = "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors() if fault["loc"])
        raise InputError(
            f"wandb refuses its settings: {cause}. Correct the job's `wandb` section, or the WANDB_* variables."
        ) from None


def choose_mode(settings: Wandb, key: str | None) -> str:
    """Without a login, wandb would ask for one at a terminal that is not there."""
    wanted = os.environ.get("WANDB_MODE", "online") if settings.mode == "auto" else settings.mode
    return "offline" if wanted == "dryrun" or (wanted == "online" and not key) else wanted


def announcement(settings: Wandb, key: str | None) -> str | None:
    """A line that says where wandb logs to, and what."""
    mode = choose_mode(settings, key)
    if mode == "offline":
        cause = "" if settings.mode == "offline" or key else ", as there is no login"
        return f"wandb logs offline{cause}. `wandb sync` can send the run's wandb folder later."
    if mode == "disabled":
        return None
    place = f"wandb logs to the project '{settings.project}' at {base_url()}"
    if settings.upload_images:
        return f"{place}, with pictures of your data. To keep those here, set wandb.upload_images: false."
    return f"{place}: the job and its scores, and no pictures. To send nothing, set wandb.mode: disabled."


class WandbRun(Logger):
    """Points are logged against our own `step`, because wandb's counter drops those that a resumed run logs again."""

    def __init__(
        self, settings: Wandb, folder: str, name: str | None, run_id: str | None, config: Mapping[str, Any]
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._name = name
        self._id = run_id
        self._config = config
        self._local = paths.cache_path(folder)
        self._calls = CallQueue("wandb", self._say_without_the_key)
        self._mode = "disabled"
        self._run: Any = None
        self._uploaded: dict[Path, int] = {}
        self.say: Callable[[str], None] = logging.getLogger(__name__).warning
        self.key: str | None = None

    def start(self, run: RunInfo | None = None) -> None:
        if self._settings.mode != "disabled":
            self.key = self.key or api_key()
        self._mode = choose_mode(self._settings, self.key)
        if self._mode != "disabled":
            self._calls.start()
            self._calls.submit(self._open_somewhere)

    def log_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self._submit(lambda run: run.log({**scalars, "step": step}))

    def log_images(self, step: int, key: str, pictures: Sequence[Picture]) -> None:
        def log(run: Any) -> None:
            if not self._takes_pictures:
                return
            import wandb
            from PIL import Image

            images = [wandb.Image(Image.fromarray(item.pixels.squeeze()), caption=item.caption) for item in pictures]
            run.log({key: images, "step": step})

        self._submit(log)

    def log_evaluation(self, step: int, sets: Sequence[Scored], scores: Mapping[str, float], images: int) -> None:
        def log(run: Any) -> None:
            media = wandb_overlays.evaluation_media(sets, scores, images if self._takes_pictures else 0)
            run.log({**media, "step": step})

        self._submit(log)

    @property
    def _takes_pictures(self) -> bool:
        """An offline run's stay in its folder."""
        return self._settings.upload_images or self._mode != "online"

    def log_summary(self, values: Mapping[str, Any]) -> None:
        """Values that belong to no step."""
        self._submit(lambda run: run.summary.update(dict(values)))

    def log_model(self) -> None:
        def log(run: Any) -> None:
            run.log_artifact(
                downloads.fresh_copy(weights_file(self._folder)), f"model-{run.id}", type="model", aliases=["best"]
            )

        self._submit(log)

    def finish(self, failed: bool) -> None:
        if not self._calls.finish(partial(self._with_the_run, lambda run: run.finish(exit_code=int(failed)))):
            self.say(
                f"wandb has not finished after {FINISH_SECONDS} s. Send the rest with `wandb sync` in {self._local}."
            )
        self.upload_offline_files()

    def upload_offline_files(self) -> None:
        """On remote storage they would otherwise be lost with the node."""
        if self._local == self._folder or self._mode != "offline":
            return
        for file in Path(self._local).glob("wandb/offline-run-*/**/*"):
            with suppress(OSError):
                if file.is_file() and self._uploaded.get(file) != (size := file.stat().st_size):
                    paths.write_bytes(paths.join(self._folder, str(file.relative_to(self._local))), file.read_bytes())
                    self._uploaded[file] = size

    def _submit(self, task: Callable[[Any], None]) -> None:
        self._calls.submit(partial(self._with_the_run, task))

    def _with_the_run(self, task: Callable[[Any], None]) -> None:
        if self._run is not None:  # or it could not be opened
            task(self._run)

    def _say_without_the_key(self, text: str) -> None:
        self.say(text.replace(self.key, "***") if self.key else text)

    def _open_somewhere(self) -> None:
        self._run = self._open()
        if self._run is None and self._mode == "online":
            self._mode = "offline"
            self._run = self._open()

    def _open(self) -> Any:
        try:
            import wandb

            os.makedirs(self._local, exist_ok=True)
            online = self._mode == "online"
            settings = wandb.Settings(
                api_key=self.key if online else None,
                base_url=base_url(),
                console="off",
                silent=True,
                symlink=False,
                init_timeout=START_SECONDS,
                disable_git=True,
                x_disable_meta=True,
                x_transaction_log_flush_interval=0.5,  # or a killed run keeps nothing
            )
            run = wandb.init(
                **self._settings.model_dump(include={"entity", "group", "tags"}),
                project=self._settings.project if "project" in self._settings.model_fields_set else default_project(),
                name=self._name,
                id=self._id,
                dir=os.path.abspath(self._local),  # wandb's service may have been started in another folder
                config=dict(self._config),
                mode=self._mode,  # type: ignore[arg-type]
                resume="allow" if online and self._id else None,
                reinit="create_new",
                settings=settings,
            )
            run.define_metric("*", step_metric="step")
        except Exception as error:
            fallback = ", so it logs offline" if self._mode == "online" else ""
            self._calls.report(f"could not start ({one_line(error):.200}){fallback}")
            with suppress(Exception):
                wandb.teardown()  # its service still holds the run's id
            return None
        return run
