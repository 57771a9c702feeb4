# The picker's config in the coordinator's layout, unless `picker.config` gives one.
plugins:
  - type: header-profile-handler
  - type: encode-filter
  - type: prefill-filter
  - type: decode-filter
  - type: kvloom-cost-scorer
schedulingProfiles:
  - name: encode
    plugins: [{pluginRef: encode-filter}, {pluginRef: kvloom-cost-scorer}]
  - name: prefill
    plugins: [{pluginRef: prefill-filter}, {pluginRef: kvloom-cost-scorer}]
  - name: decode
    plugins: [{pluginRef: decode-filter}, {pluginRef: kvloom-cost-scorer}]
