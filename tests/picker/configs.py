"""Parts of picker configs that several tests use."""

SPLITTING = """plugins:
- type: decode-filter
- type: prefill-filter
- {type: disagg-profile-handler, parameters: {stageOrder: prefill-first}}
schedulingProfiles:
- {name: decode, plugins: [pluginRef: decode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter]}"""
