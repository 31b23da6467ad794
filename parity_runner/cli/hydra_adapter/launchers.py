"""Hands a batch of jobs to the launcher that the config names.

Hydra's launchers return a batch whole or not at all, and leave it running when interrupted. So jobs go
straight to submitit and to Ray, whose handles give each result by itself and can cancel. Their settings are
still those of Hydra's plugins.
"""

from collections.abc import Sequence

from hydra.core.plugins import Plugins

from .remote import Results, Submission


class Launcher:
    def __init__(self, submission: Submission) -> None:
        context, task, config, _ = self._submission = submission
        self._hydras = Plugins.instance().instantiate_launcher(context, task, config)

    @property
    def batch_size(self) -> int:
        """How many jobs to hand over at once. Results are merged, and memory freed, between batches."""
        usual = {"BasicLauncher": 1, "LocalLauncher": 2, "SlurmLauncher": 1000}
        return self._submission.config.hydra.sweeper.max_batch_size or usual.get(self._kind, 100)

    @property
    def _kind(self) -> str:
        return type(self._hydras).__name__

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> Results:
        """Yields each job's number and its result, or why it has none. Raises if the batch is lost as one."""
        if "hydra_submitit_launcher" in type(self._hydras).__module__:
            from . import on_submitit

            cluster = "slurm" if self._kind == "SlurmLauncher" else "local"
            return on_submitit.launch(self._submission, cluster, batch, first)
        if self._kind == "RayLauncher":
            from . import on_ray

            return on_ray.launch(self._submission, batch, first)
        return enumerate(self._hydras.launch(batch, first), first)
