victim: ../../fixtures/hopper_smooth/victim.yaml
episodes: {min: 32, max: 128}
worst_return: 0
requirements:
  - {check: clean_return, min: 2500}
  # Greedy attacks do nothing even here, where `auto` makes it fall.
  - {check: retention, attack: {name: pgd, scale: std}, budget: 0.075, min: 0.8}
  - {check: retention, attack: {name: auto, scale: std}, budget: 0.025, min: 0.8}
