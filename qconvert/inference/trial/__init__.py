"""`--run`: a trial of a checkpoint in a real engine, in a process of its own. Start at `engine_trial.py`.

`child.py` and each engine's `runner.py` run in the engine's Python, which may have no qconvert and be as old as 3.10.
So they import nothing of qconvert's but `probe/`. A runner imports nothing heavy until it is called, and has:

- `NEEDS`, the modules that must be installed;
- `start(job)`, which imports the engine, and returns its `version` and `device` or raises if it cannot work here;
- `run(job, inputs)`, which returns the `model`'s class, its `outputs` as a matrix with a row for each result, and the
  names of the tensors that the engine says are `missing`, `unused`, or `ignored` by a layer that they belong to. Once
  the model is loaded, it gets its token sequences from `inputs(tokenizer, config)`;
- `explain(job, log)`, which reads in the log of a failed run what is `missing`, or that it should be tried `again`
  with `job["strict"]` off;
- `control(job)`, which runs a small sound model, and so raises if the fault is the machine's.

`jobs.py` makes the `job`. A serving engine's loader also works with no GPU and no weights: `loader_jobs.py` asks it.
"""
