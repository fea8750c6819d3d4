# Only clients with a certificate may call.
tls:
  secret: halfpipe-tls
  clientSecret: halfpipe-client-tls
