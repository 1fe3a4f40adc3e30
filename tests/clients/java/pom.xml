<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>relay.tests</groupId>
  <artifactId>provider</artifactId>
  <version>0</version>
  <!-- Only its class path is used: Java runs Provider.java from source. -->
  <dependencies>
    <dependency>
      <groupId>dev.openfeature.contrib.providers</groupId>
      <artifactId>flagd</artifactId>
      <version>0.11.15</version>
    </dependency>
    <dependency>
      <groupId>dev.openfeature</groupId>
      <artifactId>sdk</artifactId>
      <version>1.16.0</version>
    </dependency>
  </dependencies>
</project>
