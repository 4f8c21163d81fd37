# Fine-tunes IBM's weights on your chats, and then improves them on your tasks with RL.
# It runs unmodified, on small examples about a shop. Replace the files with your own, and raise
# `steps`. Paths are relative to this file. The learning rates are Pluton's conservative defaults.
model: ibm-granite/granite-4.0-350m

evals:  # scored before the first stage and after each; add one per capability that must not regress
  - name: held-out
    env: math
    data: test.jsonl
    answer_format: boxed
    instruction: &box 'Work it out briefly, and put the final answer in \boxed{}.'
    max_new_tokens: 96

stages:
  - {name: clean, kind: curate, data: chats.jsonl}  # add a `judge` to rate the chats too

  - name: sft
    kind: sft
    data: "@clean"
    epochs: 1
    batch_size: 8
    lr: 1e-5
    gate: &gate {held-out: {max_drop: 0.1}}  # with 500 test tasks, make it 0.03

  - name: rl
    kind: rl
    envs:
      - {env: math, data: tasks.jsonl, answer_format: boxed, instruction: *box}
    steps: 4
    prompts_per_step: 4
    group_size: 8
    max_new_tokens: 96
    lr: 1e-6
    gate: *gate

  - {name: ship, kind: export, formats: [bf16]}  # or fp8, "gguf:Q4_K_M" and others
