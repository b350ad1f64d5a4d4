# Qwen2.5-7B at the set size that arXiv 2609.37879 reports for a 5% rise in loss, by deletion.
# The paper measured it on OpenWebText, and found 31 on WikiText-103.
version: 1
model: Qwen/Qwen2.5-7B
edits:
  - {type: top_n, n: 33, ranking: attention, renormalize: false}
evaluate:
  - {task: perplexity, text: wikitext2, samples: 50, seq_len: 1024}
