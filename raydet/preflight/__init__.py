"""The driver's work before step 1: resolve the job, check its data, try the model out, open the run folder."""
