# The full Granite recipe on a model of a million parameters: from scratch, offline, in minutes.
# The model learns toy tasks and nothing else. The stages are those that train a large one.
# `pluton init nano` writes this file and its data, to edit. Paths are relative to this file.
# The learning rates suit this tiny model and would ruin a real one: there, start from the defaults.
model: {preset: pluton-1m, context: 128}
seed: 0

# Pre-training sources, named for the corpora that they imitate. The first six come from Python's
# standard library. The others are generated, and every answer in them is correct.
sources: &sources
  web: text/docstrings.jsonl
  quality_web: {data: text/docstrings.jsonl, filters: {min_chars: 100, duplicates: true}}
  code: text/code.jsonl
  repositories: {data: text/code.jsonl, group_by: repo}  # a package is one long document
  technical: text/manual.jsonl
  books: text/manual.jsonl
  math: text/math.jsonl
  multilingual: text/multilingual.jsonl
  domain: text/domain.jsonl
  synthetic: text/synthetic.jsonl
  reasoning: text/reasoning.jsonl
  instructions: text/instructions.jsonl
  code_instructions: text/code_instructions.jsonl

# Scored before the first stage and after each, on problems that no stage trains on.
evals:
  # "Which is the smallest: 31, 12 or 25?" Without a chat template, it measures pre-training.
  - name: plain-text
    env: math
    data: &ranking test/ranking.jsonl
    answer_format: boxed
    plain: true
    max_new_tokens: 20
  # The same questions as chats, which score 0 until SFT has taught the format.
  - {name: thinking-on, env: math, data: *ranking, answer_format: boxed, thinking: on, max_new_tokens: 32}
  - {name: thinking-low, env: math, data: *ranking, answer_format: boxed, thinking: low, max_new_tokens: 20}
  - {name: thinking-off, env: math, data: *ranking, answer_format: boxed, thinking: off, max_new_tokens: 8}
  # "What is 23 times 31?" expects a call of multiply(a=23, b=31).
  - {name: tools, env: tools, data: test/tools.jsonl, thinking: on, max_new_tokens: 56}
  # "... Reply in double quotes."
  - {name: instructions, env: instructions, data: test/instructions.jsonl, limit: 50, thinking: off, max_new_tokens: 16}
  # "Hello, I am Ada from Oslo." Once the reward model exists, it scores the earlier models too.
  - {name: liked, env: chat, data: test/chat.jsonl, rewards: {kind: model, model: "@reward"}, thinking: off, max_new_tokens: 16}

stages:
  - {name: tokenizer, kind: tokenizer, vocab_size: 1024, sources: *sources, sample_chars: 30K}

  # Pre-training has Granite's mixes, in percent of the tokens. Granite spends two thirds of its
  # tokens on the first phase. Here the next two get the most, as they contain the evaluated tasks.
  - name: general
    kind: pretrain
    tokens: 150K
    warmup: 0.2
    schedule: power
    mix: {web: 59, code: 20, math: 7, technical: 10.5, multilingual: 2, domain: 1.5}
    validation_tokens: 1024  # of each source

  # A phase inherits the learning rate, the optimizer state and the data position of each source.
  - name: math-and-code
    kind: pretrain
    tokens: 750K
    schedule: power
    mix: {quality_web: 12, code: 30, math: 35, technical: 10, multilingual: 3, domain: 1, synthetic: 9}
    validation_tokens: 1024

  # Reasoning and instruction data are added as the learning rate decays.
  - name: annealing
    kind: pretrain
    tokens: 750K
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
    validation_tokens: 1024

  - name: refinement
    kind: pretrain
    tokens: 80K
    schedule: linear
    mix: {quality_web: 40, code: 20, math: 20, reasoning: 6, instructions: 9, code_instructions: 5}
    validation_tokens: 1024

  # The fifth phase extends the context in steps. Each ends by merging with its input model, to
  # preserve short-context quality. The first inherits the mix, and selects its merge weight by loss.
  - {name: long, kind: extend, context: 512, tokens: 60K, validation_tokens: 1024}
  - name: longer
    kind: extend
    context: 2K
    tokens: 30K
    batch_size: 1
    mix: {books: 80, repositories: 20}
    merge: 0.5
    validation_tokens: 2048

  # The raw chats have duplicates, malformed rows, invalid tool calls, repetition and eval questions.
  # clean/report.html shows each reason to drop a row, with examples.
  - {name: clean, kind: curate, data: train/raw_chats.jsonl}

  # The SFT data is deliberately flawed, so that RL has something to correct. In 70% of the chats the
  # reply always gives the largest number, ignores the instruction, or is curt. No curation filter
  # detects that. The chat scores rise here. `liked` falls, and so does `plain-text`, as this data has
  # no plain text. The run logs such regressions, and only a `gate` acts on them.
  - {name: sft, kind: sft, data: "@clean", epochs: 2, batch_size: 32, lr: 2e-3}

  # RL with verifiable rewards. In each group of eight replies, the correct ones are reinforced.
  - name: rlvr
    kind: rl
    envs:
      - {env: math, data: train/ranking.jsonl, answer_format: boxed, weight: 3}
      - {env: tools, data: train/tools.jsonl}
    thinking: {on: 1, low: 1, off: 1}
    steps: 50
    prompts_per_step: 16
    group_size: 8
    max_new_tokens: 64
    advantage: leave_one_out
    lr: 3e-4
    schedule: linear
    # If a score drops by more than this, the run continues from a merge of the stage's input and
    # output models, or from the input model if no merge passes. The default action is to stop.
    gate:
      tools: &guard {max_drop: 0.05, action: merge}

  # A booster is a short RL stage on one weak capability. Some math is mixed in against forgetting.
  - name: booster
    kind: rl
    envs:
      - {env: instructions, data: train/instructions.jsonl, weight: 3}
      - {env: math, data: train/ranking.jsonl, answer_format: boxed}
    thinking: {on: 1, low: 1, off: 2}
    steps: 20
    prompts_per_step: 12
    group_size: 8
    max_new_tokens: 48
    advantage: leave_one_out
    lr: 2e-4
    schedule: linear
    gate: {thinking-on: *guard, thinking-low: *guard, thinking-off: *guard, tools: *guard}

  # RLHF, for tasks without a verifier. A reward model learns to prefer friendly replies to curt
  # ones, and RL then maximizes its scores. `kl` keeps the policy close to the reference model.
  - {name: reward, kind: reward_model, data: train/pairs.jsonl, validation: test/pairs.jsonl, lr: 1e-3}
  - name: rlhf
    kind: rl
    envs:
      - {env: chat, data: train/chat.jsonl, rewards: {kind: model, model: "@reward"}}
    thinking: {on: 1, low: 1, off: 2}
    steps: 15
    prompts_per_step: 8
    group_size: 8
    max_new_tokens: 40
    kl: 0.05
    lr: 2e-4
    schedule: linear
    # IBM's math scores regressed in this stage.
    gate: {thinking-on: *guard, thinking-low: *guard, thinking-off: *guard, tools: *guard, instructions: *guard}

  # Each export is loaded back and compared with its source on these chats.
  - {name: ship, kind: export, formats: [bf16, "gguf:F16"], data: "@clean"}
