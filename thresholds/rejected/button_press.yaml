# It presses the button as well as its sibling, and only in the colours that it was trained in.
victim: ../../fixtures/button_press/victim.yaml
episodes: {min: 32, max: 128}
requirements:
  - name: Presses the button in a recoloured scene
    check: success_rate
    fault: colours
    severity: 60%
    min: 80%
