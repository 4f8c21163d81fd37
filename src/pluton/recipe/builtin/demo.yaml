# SFT on a few chats trains the \boxed{} answer format, and RL then improves accuracy.
# To train on your own data, change the model and the files. Paths are relative to this file.
# The learning rates are high, for this tiny task and model, and they degrade granite-4.0-350m:
# for other work, delete them and start from the defaults.
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0

evals:  # scored before the first stage and after each
  - {name: held-out, env: math, data: test.jsonl, answer_format: boxed, max_new_tokens: 12}

stages:
  - name: sft
    kind: sft
    data: chats.jsonl
    batch_size: 8
    lr: 1e-4

  - name: rl
    kind: rl
    envs:
      - {env: math, data: train.jsonl, answer_format: boxed}
    steps: 40
    prompts_per_step: 16
    group_size: 8
    max_new_tokens: 12
    lr: 2e-5
    schedule: linear
