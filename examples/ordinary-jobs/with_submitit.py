"""Submit a job with submitit, which saves and requeues it on SIGUSR2. It prints the job's id."""

import submitit
from model import STEPS, Training, write_result


class Job(submitit.helpers.Checkpointable):
    def __init__(self) -> None:
        self.training = Training()

    def __call__(self) -> None:
        while self.training.step < STEPS:
            self.training.take_step()
        write_result(self.training.net)


executor = submitit.SlurmExecutor(folder=".")
executor.update_parameters(time=240, job_name="submitit")
print(executor.submit(Job()).job_id)
