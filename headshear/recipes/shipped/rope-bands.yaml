# SmolLM2-135M's low RoPE band at half speed in some layers.
version: 1
model: HuggingFaceTB/SmolLM2-135M
edits:
  - {type: rope, band: low, angle: 0.5, layers: 4-11}
evaluate:
  - {task: perplexity, samples: 4, seq_len: 512}
