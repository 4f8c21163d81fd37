# Granite's five phases at laptop scale. Link or copy the public data to `data` in this directory.
# GSM8K substitutes for reasoning data, and GPTeacher for instructions and synthetic text.
model: {preset: pluton-1m, context: 256}
sources:
  web: data/pretrain/web_c4.jsonl.gz
  quality_web: data/pretrain/wikipedia_passages.jsonl.gz
  code: data/pretrain/code.jsonl.gz
  math: data/pretrain/math_text.jsonl.gz
  technical: data/pretrain/technical_docs.jsonl.gz
  multilingual: data/pretrain/multilingual.jsonl.gz
  domain: data/pretrain/wikipedia_articles.jsonl.gz
  synthetic: data/chat/alpaca_gpteacher_*.json.gz
  reasoning: data/math/gsm8k_train.jsonl.gz
  instructions: data/chat/alpaca_gpteacher_roleplay.json.gz
  code_instructions: data/chat/alpaca_gpteacher_codegen.json.gz
  books: data/pretrain/books.jsonl.gz
  repositories: {data: data/pretrain/code.jsonl.gz, group_by: repo}
stages:
  - {name: tokenizer, kind: tokenizer, vocab_size: 4096}
  - name: general
    kind: pretrain
    tokens: 1M
    schedule: power
    mix: {web: 59, code: 20, math: 7, technical: 10.5, multilingual: 2, domain: 1.5}
  - name: math-and-code
    kind: pretrain
    tokens: 200K
    schedule: power
    mix:
      {quality_web: 12, code: 30, math: 35, technical: 10, multilingual: 3, domain: 1, synthetic: 9}
  - name: annealing
    kind: pretrain
    tokens: 200K
    schedule: exponential
    mix:
      quality_web: 16.67
      code: 16.67
      math: 16.67
      technical: 12.5
      multilingual: 4.5
      synthetic: 8.5
      reasoning: 12.5
      instructions: 7.5
      code_instructions: 4.5
  - name: refinement
    kind: pretrain
    tokens: 50K
    mix: {quality_web: 40, code: 20, math: 20, reasoning: 6, instructions: 9, code_instructions: 5}
  - {name: longer, kind: extend, context: 1K, tokens: 200K}
  - {name: long, kind: extend, context: 2K, tokens: 200K}
  - {name: longest, kind: extend, context: 8K, tokens: 160K, batch_size: 1, mix: {books: 80, repositories: 20}}
