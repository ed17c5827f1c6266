"""Finds things on a page as its reader does: by what they say."""

from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def until(self, condition):
        wait = WebDriverWait(self.driver, 120, 0.05, [StaleElementReferenceException])
        return wait.until(lambda _: condition())

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        return self.until(lambda: self.all(selector))[0]

    def texts(self, selector) -> list[str]:
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.driver.execute_script(script, selector)

    def wait_for_text(self, selector, text):
        self.until(lambda: any(text in found for found in self.texts(selector)))

    def press(self, label):
        path = f"//*[self::button or self::a or self::summary][.='{label}'][not(@disabled)]"
        self.scroll_to(self.until(lambda: self.driver.find_element(By.XPATH, path))).click()

    def scroll_to(self, element):
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        return element

    def pointer_at(self, element, x=0, y=0):
        """Actions that begin with a move to that offset from the element's centre."""
        return ActionChains(self.driver, 0).move_to_element_with_offset(
            self.scroll_to(element), x, y
        )

    def rows(self, section) -> list[list[str]]:
        rows = self.all(f"[aria-label='{section}'] tbody tr")
        cells = [row.find_elements(By.TAG_NAME, "td") for row in rows]
        return [[cell.get_property("textContent") for cell in row] for row in cells]
