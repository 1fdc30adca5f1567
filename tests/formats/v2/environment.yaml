name: sample
dependencies:
  - pip:
      - --extra-index-url ${LAB_INDEX}
      - tiny==1.0
      - git+https://example.invalid/greet.git@3aa6e5b9170eecc532b60da32b23fb44a2801a92
