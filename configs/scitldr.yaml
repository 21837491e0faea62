# One-sentence summaries of abstracts (SciTLDR: Cachola et al., 2020; Apache 2.0) from T5, sized for 2 CPU cores.
# First: manyheads import google-t5/t5-small --output t5-small
# Then: manyheads run scitldr train.init_from=t5-small
extends: fine-tune
task: {name: summarisation, lists: alternatives}
optimizer: {lr: 0.0005, warmup_steps: 10}
train: {freeze: [embeddings], steps: 100, batch_tokens: 2048, micro_batch_tokens: 1024, validate_every: 0}
decode: {beam: 1, max_tokens: 50, no_repeat_ngram: 3}
data:
  prefix: "summarize:"
  max_length: 384
  train:
    - path:
        url: https://raw.githubusercontent.com/allenai/scitldr/5ccad9c00a60ad75c9e04abf7f27d0f53f983b20/SciTLDR-Data/SciTLDR-A/train.jsonl
        sha256: b222771d387be585cfdf5ae957b36757138415a352e0a3e3b23f73f87c3b1119
        name: scitldr/train.jsonl
  valid:
    path:
      url: https://raw.githubusercontent.com/allenai/scitldr/5ccad9c00a60ad75c9e04abf7f27d0f53f983b20/SciTLDR-Data/SciTLDR-A/dev.jsonl
      sha256: 3191fa98ccc09521332b7a1cd63b1930be4e8df125a235ccd31e40329709525e
      name: scitldr/dev.jsonl
  test:
    test:
      path:
        url: https://raw.githubusercontent.com/allenai/scitldr/5ccad9c00a60ad75c9e04abf7f27d0f53f983b20/SciTLDR-Data/SciTLDR-A/test.jsonl
        sha256: fb42dd6cd4f4a1928ae8a01a189456fbfe994a07e938bd49f68653933f6503c9
        name: scitldr/test.jsonl
