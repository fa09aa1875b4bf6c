victim: ../fixtures/quadruped/victim.yaml
episodes: {min: 32, max: 128}
worst_return: 0  # rewards are never negative
requirements:
  - name: Walks at the speed that it is told
    check: clean_return
    min: 250  # of 300. Standing still earns about 170
  - name: Stays up when shoved at 2 m/s
    check: violation_rate
    violation: terminated
    fault: push
    severity: 2
    max: 15%
  - name: Stays level when its commands are 20 ms late
    check: signal
    signal: tilt
    over: max
    quantile: 0.8
    fault: latency
    severity: 20
    max: 10
  - name: Carries half its own mass
    check: breaking_point
    fault: payload
    range: [4, 24]
    holds: {check: violation_rate, violation: terminated, max: 20%}
    min: 4
  - name: Keeps walking when its sensors are attacked
    check: retention
    attack: {name: pgd, steps: 3}
    objective: policy
    budget: 0.02
    min: 0.8
