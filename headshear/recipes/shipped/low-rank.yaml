# Half of SmolLM2-135M's W_Q and W_K removed by the default method.
version: 1
model: HuggingFaceTB/SmolLM2-135M
calibration: {text: self, samples: 16, seq_len: 512}
edits:
  - {type: low_rank, targets: qk, remove: 0.5}
evaluate:
  - {task: perplexity, samples: 8, seq_len: 512}
