apiVersion: 1
providers:
  - name: Baton
    type: file
    options: {path: $GF_PATHS_PROVISIONING/../dashboards}
