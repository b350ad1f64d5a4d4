# For `headshear sweep`: four cases of quality.py on any model, beside the whitened baseline. See benchmarks/README.md.
version: 1
calibration: {text: wikitext2, samples: 32, seq_len: 1024}
edits:
  - {type: low_rank}
evaluate:
  - {task: perplexity, text: wikitext2, samples: 16, seq_len: 1024}
  - {task: perplexity, text: c4, samples: 16, seq_len: 1024}
sweep:
  edits.0:
    - {type: low_rank, remove: 0.5}
    - {type: low_rank, remove: 0.75}
    - {type: low_rank, targets: all, remove_total: 0.1}
    - {type: low_rank, targets: all, remove_total: 0.2}
    - {type: low_rank, method: whitened, remove: 0.5}
    - {type: low_rank, method: whitened, remove: 0.75}
    - {type: low_rank, method: whitened, targets: all, remove_total: 0.1}
    - {type: low_rank, method: whitened, targets: all, remove_total: 0.2}
