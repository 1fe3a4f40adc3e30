// The Java flagd provider as a process. FLAGD_* variables configure it. Each line of input names a
// string flag, and each line of output is that flag's value, or "-" if it has none.

import dev.openfeature.contrib.providers.flagd.FlagdProvider;
import dev.openfeature.sdk.OpenFeatureAPI;

void main() {
    var api = OpenFeatureAPI.getInstance();
    api.setProviderAndWait(new FlagdProvider());
    var client = api.getClient();
    for (String key; (key = IO.readln()) != null; ) {
        IO.println(client.getStringValue(key, "-"));
    }
}
