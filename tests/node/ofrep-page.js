// A web page's script: it shows one flag's value in the title, through the OFREP web provider.

import { OFREPWebProvider } from "@openfeature/ofrep-web-provider";
import { OpenFeature, ProviderEvents } from "@openfeature/web-sdk";

window.showFlag = async ({ baseUrl, key, flag, context }) => {
  const headers = [["Authorization", `Bearer ${key}`]];
  await OpenFeature.setProviderAndWait(new OFREPWebProvider({ baseUrl, headers }), context);
  const client = OpenFeature.getClient();
  const show = () => (document.title = client.getStringValue(flag, "code default"));
  client.addHandler(ProviderEvents.ConfigurationChanged, show);
  show();
};
