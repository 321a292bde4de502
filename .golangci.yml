version: "2"
run:
  tests: true
linters:
  default: standard
  enable:
    - errorlint
    - gocritic
    - misspell
    - nilerr
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    misspell:
      ignore-rules: [optimiser]
    revive:
      enable-default-rules: true
      rules:
        - name: redefines-builtin-id # SoftMaxStats names a result max
          disabled: true
  exclusions:
    rules:
      - path: internal/op/ # adapter.Op documents these two methods for every op
        text: exported method \w+\.(Name|Define) should have comment
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
