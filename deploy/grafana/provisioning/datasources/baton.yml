apiVersion: 1
datasources:
  - name: Baton's Prometheus
    uid: baton
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData: {timeInterval: 5s}
