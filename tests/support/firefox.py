"""The system's Firefox on the live page. Selenium drives it, since Playwright needs a build of its own."""

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.support.deployment import eventually
from tests.support.programs import program


class Firefox(webdriver.Firefox):
    def __init__(self):
        options = webdriver.FirefoxOptions()
        options.binary_location = program("firefox-esr", "firefox")
        options.add_argument("--headless")
        super().__init__(options, webdriver.FirefoxService(program("geckodriver")))

    def visit(self, url, key):
        self.get(url)
        eventually(lambda: self.switch_to.active_element == self.find("#key"))
        self.press(key, Keys.ENTER)
        eventually(self.find("main").is_displayed)

    def find(self, selector):
        return self.find_element("css selector", selector)

    def press(self, *keys):
        ActionChains(self).send_keys(*keys).perform()

    def wait_for(self, selector, text):
        """Until the first match shows the text. One script finds and reads it, since a refresh may remove it."""
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        eventually(lambda: text in self.execute_script(script, selector))
