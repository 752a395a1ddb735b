"""The tasks that `srun` starts."""

import os
import re
import signal

from lightning.pytorch.plugins.environments import SLURMEnvironment

from datamodules.errors import UserError


def is_task() -> bool:
    return "LOCAL_RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


class SlurmStep(SLURMEnvironment):
    """Follows the step that srun started. Lightning's class follows the job, and refuses a plain `--ntasks`."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.auto_requeue = False
        self.requeue_signal = signal.SIGUSR1

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def global_rank(self) -> int:
        return self.node_rank() * self.devices + self.local_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        # SLURM writes the tasks of each node as `2(x3),1`.
        layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", str(num_devices))
        per_node = set(map(int, re.findall(r"(?:^|,)(\d+)", layout)))
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", num_nodes))
        if self.world_size() != num_devices * num_nodes or nodes != num_nodes or per_node != {num_devices}:
            raise UserError(
                f"srun started {self.world_size()} tasks on {nodes} node(s), but --devices is {num_devices} and "
                f"--num-nodes is {num_nodes}. Give srun --nodes {num_nodes} --ntasks-per-node {num_devices}, "
                "and no other --ntasks."
            )

    def has_own_gpus(self, visible: int) -> bool:
        """With `--gpus-per-task`, a task sees only its own GPUs, which are numbered from 0."""
        return visible < self.devices and (visible == 1 or "SLURM_GPUS_PER_TASK" in os.environ)
