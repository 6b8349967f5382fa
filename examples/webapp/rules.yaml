rules:
  summary:
    steps:
      - name: summary
        models: [openai/gpt-5.4-mini]
        files: ["{{ inputs.report }}"]
        prompt: Give this document a title, and sum it up in three points.
        max_tokens: 4000
        schema:
          type: object
          required: [title, points]
          properties:
            title: {type: string}
            points: {type: array, items: {type: string}, minItems: 3, maxItems: 3}
