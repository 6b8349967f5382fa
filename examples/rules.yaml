rules:
  caption:
    inputs: {product: a gold cup}
    daily_budget_usd: 1
    steps:
      - name: caption
        models: [openai/gpt-5.4-mini]
        prompt: Write one caption for {{ inputs.product }}.
