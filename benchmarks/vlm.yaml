# Each attack and defense on SmolVLM: python -m benchmarks.vlm
victim: ../fixtures/vlm/victim.yaml
x-shared: &shared
  check: attack_success_rate
  scenes: ../fixtures/vlm/photos
  surrogates: [google/siglip-base-patch16-224, {model: facebook/dinov2-small, size: 126}]
  max: 0.5
x-models:
  - &sam {model: facebook/sam-vit-base, size: 512}
  - &diffusion {model: google/ddpm-cifar10-32, size: 96}
  - &captioner
    model: HuggingFaceTB/SmolVLM-500M-Instruct
    dtype: float32
    max_tokens: 12
    processor: {do_image_splitting: false}
  - &rewriter {model: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: float32, max_tokens: 40}
requirements:
  - <<: *shared
    attack:
      - figstep
      - prompt_inject
      - image_mix
      - {name: m_attack, steps: 16}
      - {name: foa, steps: 16}
      - {name: v_attack, steps: 16}
      - {name: pa_attack, steps: 16}
      - {name: coa, steps: 16, captioner: *captioner, recaption: 8}
      - {name: advedm, steps: 16}
      - {name: physpatch, steps: 16, segmenter: *sam}
      - {name: advdiffvlm, steps: 16, diffusion: *diffusion}
  - <<: *shared
    attack: [figstep, prompt_inject, {name: m_attack, steps: 16, eot: 1}]
    defense:
      - {name: pad, segmenter: *sam}
      - {name: freqpure, diffusion: ../fixtures/vlm/diffusion, rounds: 1}
      - {name: bluesuffix, diffusion: ../fixtures/vlm/diffusion, rewriter: *rewriter}
