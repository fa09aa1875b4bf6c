# thresholds/nightly has the other scene faults.
victim: ../fixtures/button_press_robust/victim.yaml
episodes: {min: 32, max: 128}
requirements:
  - name: Presses the button in a recoloured scene
    check: success_rate
    fault: colours
    severity: 60%
    min: 80%
