victim: ../../fixtures/button_press_robust/victim.yaml
episodes: {min: 32, max: 128}
requirements:
  - {check: success_rate, min: 80%}
  - {check: success_rate, attack: gaussian_noise, severity: 4/255, min: 80%}
  - {check: success_rate, fault: [colours, distractors, object_shift, start_pose], severity: 60%, min: 80%}
  - {check: success_rate, fault: lighting, severity: 30%, min: 80%}
  - {check: success_rate, fault: camera_shift, severity: 5, min: 80%}
