# Spark on Ray, through RayDP. docs/frameworks.md lists its pitfalls.
name: ray-spark
channels:
  - conda-forge
dependencies:
  - python=3.12
  - openjdk=17  # the newest Java that Spark 3.5 supports, and RayDP has no Spark 4
  - pip
  - pip:
      - ray[default,data]
      - raydp
variables:
  # Ray's serializer, Spark and Arrow read private fields of these packages, which Java 17 forbids.
  # The first option keeps Java from leaving a folder of statistics in each node's /tmp.
  JDK_JAVA_OPTIONS: >-
    -XX:-UsePerfData
    --add-opens=java.base/java.io=ALL-UNNAMED
    --add-opens=java.base/java.lang=ALL-UNNAMED
    --add-opens=java.base/java.lang.invoke=ALL-UNNAMED
    --add-opens=java.base/java.math=ALL-UNNAMED
    --add-opens=java.base/java.net=ALL-UNNAMED
    --add-opens=java.base/java.nio=ALL-UNNAMED
    --add-opens=java.base/java.text=ALL-UNNAMED
    --add-opens=java.base/java.util=ALL-UNNAMED
    --add-opens=java.base/java.util.concurrent=ALL-UNNAMED
    --add-opens=java.base/java.util.concurrent.atomic=ALL-UNNAMED
    --add-opens=java.base/sun.nio.ch=ALL-UNNAMED
    --add-opens=java.base/sun.nio.cs=ALL-UNNAMED
    --add-opens=java.base/sun.security.action=ALL-UNNAMED
    --add-opens=java.base/sun.util.calendar=ALL-UNNAMED
