# nano, with Granite 4.2's agentic stages. It needs Linux, bubblewrap, git and pytest.
# With the --out of a finished nano, it keeps that run's tokenizer and pre-training.
extends: nano

# Eight held-out tasks each: only enough to check that the model uses the tools.
evals:
  # "Ada is 23. In Python, read n and print the age in n years."
  - {name: code, env: code, data: test/code.jsonl, thinking: off, max_new_tokens: 32}
  # "ages.py is wrong: Ada is 23." A hidden test checks the edit.
  - name: swe
    env: swe
    data: test/swe.jsonl
    python: own  # the environment that Pluton runs in
    max_turns: 2
    thinking: off
    max_new_tokens: 80
  # "Write 23 in a file named Ada."
  - {name: terminal, env: terminal, data: test/terminal, max_turns: 2, time_limit: 2, thinking: off, max_new_tokens: 48}
  # "How old is Ada?" The ages in this corpus are in no other.
  - name: search
    env: search
    data: test/search.jsonl
    corpus: test/corpus.jsonl
    instruction: ""
    max_turns: 2
    thinking: off
    max_new_tokens: 40

stages:
  # RL can only reinforce behavior that the model samples, so SFT comes first. In 40% of the
  # demonstrations the agent skips the task. As in Granite 4.2, some of the first phase is replayed.
  - name: agent-sft
    kind: sft
    after: sft
    data: train/agent_chats.jsonl
    replay: {stage: sft, share: 0.16}
    keep_eval_overlap: true  # `search` asks the same questions, of a corpus with other answers
    epochs: 2
    batch_size: 24
    lr: 2e-3

  # Generated code runs in a sandbox. The loss covers only the tokens that the model generated.
  - name: code
    kind: rl
    after: booster
    envs: {env: code, data: train/code.jsonl}
    <<: &few_steps
      thinking: off
      steps: 4
      prompts_per_step: 2
      group_size: 8
      max_new_tokens: 80
      advantage: leave_one_out
      kl: 0.01
      lr: 1e-4
      gate: {thinking-on: {max_drop: 0.05, action: merge}}

  - name: swe
    kind: rl
    after: code
    envs: {env: swe, data: train/swe.jsonl, python: own, max_turns: 3}
    <<: *few_steps

  - name: terminal
    kind: rl
    after: swe
    envs: {env: terminal, data: train/terminal, max_turns: 3, time_limit: 2}
    <<: *few_steps

  - name: search
    kind: rl
    after: terminal
    envs: {env: search, data: train/search.jsonl, corpus: train/corpus.jsonl, instruction: "", max_turns: 3}
    keep_eval_overlap: true
    <<: *few_steps
