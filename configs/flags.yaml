# Flags for origin.toml. This is flagd's format, so flagd's schema and editors work on it.
$evaluators:
  is-staff:
    ends_with: [{ var: email }, "@example.com"]

flags:
  new-checkout:
    state: ENABLED
    variants: { on: true, off: false }
    defaultVariant: off
    targeting:
      if:
        - $ref: is-staff
        - on
        - fractional: [[on, 10], [off, 90]]
    metadata: { flagSetId: payments }

  results-per-page:
    state: ENABLED
    variants: { few: 10, many: 50 }
    defaultVariant: few
    metadata: { flagSetId: search }
